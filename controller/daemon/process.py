"""The long-lived process: starts the controller, probes links, polls counters and answers requests."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from switchsum import p4src, topologies
from switchsum.controller.client import CONTROLLER_RPC, SOCKET_NAME
from switchsum.controller.daemon.core import Controller
from switchsum.controller.daemon.requests import Requests
from switchsum.controller.daemon.user_policy import load_policy
from switchsum.controller.errors import BadRequest, ControllerError, Refused, SwitchError
from switchsum.controller.plan import liveness, probes, sickness
from switchsum.controller.plan.admission import check_number
from switchsum.controller.plan.fabric import Fabric
from switchsum.controller.plan.options import FabricOptions
from switchsum.controller.plan.planner import POLL_S
from switchsum.controller.rpc import RpcServer
from switchsum.controller.switches.schema import schema_of
from switchsum.topologies import Switch, Topology
from switchsum.topologies.text import read_json

REPORT_POLLS = 5  # A busy tenant's fabric report is refreshed once in this many polls,
FULL_REPORT_POLLS = 100  # and an idle one's once in this many.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ControllerSettings(FabricOptions):
    topology: Topology
    state: Path
    grpc: Mapping[str, str] = field(default_factory=dict)  # Addresses, over those in the topology.
    wait_s: float = 5.0  # For the switches to answer, at the start.
    election_id: tuple[int, int] | None = None


@contextlib.contextmanager
def running(settings: ControllerSettings) -> Iterator[Controller]:
    """A controller that works in threads for the length of the block."""
    topology = _with_addresses(settings.topology, settings.grpc)
    check_number("the wait", settings.wait_s, 0, 3600)
    fabric, slots = Fabric.of(topology, **FabricOptions.given_in(settings)), settings.slots(topology)
    policy, state = load_policy(settings.policy), settings.state.absolute()
    program = p4src.load(None if settings.program is None else Path(settings.program))
    ack_priority = settings.ack_queue(program.expedites_acks, has_queues=False)
    fabric = dataclasses.replace(fabric, joins_peers=program.joins_peers, ack_priority=ack_priority)
    if policy.design != "switchsum" and not program.has_baselines:
        raise BadRequest(f"--policy {settings.policy} needs the table baselines, which --program lacks")
    if settings.seed is not None and not program.seeds_loss:
        raise BadRequest("--seed needs the actions attach_seeded and to_host_seeded, which --program lacks")

    with contextlib.ExitStack() as stack:
        stack.enter_context(_owning(state))
        controller = stack.enter_context(
            contextlib.closing(Controller(state, fabric, program, policy, slots, settings.election_id))
        )
        schema_of(program.p4info_path, program.cookie)  # Once, and not on the switches' time.
        _connect(controller, settings.wait_s)
        timer = probes.ProbeTimer(time.monotonic)
        prober = probes.Prober(controller.plan.fabric, controller.sessions, timer)
        finder = sickness.LossFinder(controller.plan.fabric, controller.meter.read, timer.trip_s)

        def probe() -> None:
            found = prober.tick(controller.plan.fabric, finder.extra_probes())
            controller.set_health(found, prober.unanswered)

        def find_loss() -> None:
            controller.set_verdicts(finder.judge(controller.plan.fabric, time.monotonic()))

        stack.enter_context(_repeating(probes.TICK_S, probe))
        stack.enter_context(_repeating(sickness.ROUND_TICKS * probes.TICK_S, find_loss))
        heartbeats = liveness.Liveness()

        def check_liveness() -> None:
            answered = {name: session.answered() for name, session in controller.sessions.items()}
            silent = heartbeats.silent(answered)
            for name, session in controller.sessions.items():
                session.silent = name in silent and session.connected
            controller.jobs.report_silent(silent)

        check_liveness()
        stack.enter_context(_repeating(liveness.ROUND_S, check_liveness))
        stack.enter_context(_repeating(POLL_S, _CounterPoller(controller).step))
        stack.enter_context(_repeating(POLL_S, controller.expire_leases))
        requests = Requests(controller, settings.policy)
        methods = {name: getattr(requests, name) for name in vars(Requests) if not name.startswith("_")}
        server = stack.enter_context(RpcServer(CONTROLLER_RPC, state / SOCKET_NAME, methods))
        stack.enter_context(_repeating(0, server.handle_request))
        yield controller


class _CounterPoller:
    """Reads no more counters than the policy and the reports need, since parsing them is not cheap."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._steps = 0
        self._busy: set[str] = set()

    def step(self) -> None:
        controller = self._controller
        tenants, follows_traffic = controller.tenants.values(), controller.plan.policy.follows_traffic
        step, reporting = self._steps, self._steps % REPORT_POLLS == 0
        self._steps += 1
        if reporting or (follows_traffic and len(tenants) > 1):
            self._busy |= controller.meter.poll(tenants)
        if reporting:
            # Idle tenants take turns. All at once would keep a core from the packets for a tenth of a second.
            due = [t for t in tenants if not step or (step - t.id * REPORT_POLLS) % FULL_REPORT_POLLS == 0]
            controller.meter.refresh({*due, *(t for t in tenants if t.name in self._busy)}, everywhere=False)
            self._busy.clear()
        if follows_traffic or controller.plan.stale:
            controller.rebalance()
        if reporting:
            controller.report(tenants)
            controller.publish()  # In case the disk was full at the last change.


def _with_addresses(topology: Topology, given: Mapping[str, str]) -> Topology:
    for name in given:
        topology.switch(name)

    def placed(switches: tuple[Switch, ...]) -> tuple[Switch, ...]:
        return tuple(dataclasses.replace(s, grpc=given.get(s.name, s.grpc)) for s in switches)

    topology = dataclasses.replace(topology, leaves=placed(topology.leaves), spines=placed(topology.spines))
    if missing := [switch.name for switch in topology.switches if not switch.grpc]:
        raise BadRequest(
            f"no P4Runtime address for {', '.join(missing)}: give each switch a `grpc` key in the topology "
            f"file, or pass --grpc {missing[0]}=HOST:PORT"
        )
    for switch in topology.switches:
        host, _, port = str(switch.grpc).rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise BadRequest(f"the P4Runtime address of {switch.name} is {switch.grpc!r}; expected HOST:PORT")
    return topology


@contextlib.contextmanager
def _owning(state: Path) -> Iterator[None]:
    try:
        state.mkdir(parents=True, exist_ok=True)
        file = open(state / "controller.lock", "a")  # noqa: SIM115
    except OSError as error:
        raise BadRequest(f"cannot keep the controller's state in {state}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"another controller is running in {state}") from None
        (state / SOCKET_NAME).unlink(missing_ok=True)  # A killed controller leaves it behind.
        yield


def _connect(controller: Controller, wait_s: float) -> None:
    """A first start needs every switch. With tenants to look after, a missing one is waited for instead."""
    for session in controller.sessions.values():
        session.start()
    deadline = time.monotonic() + wait_s
    while waiting := [session for session in controller.sessions.values() if not session.connected]:
        # A switch that has answered may be slow to take the program, and that call has its own deadline.
        failed = [session.problem for session in waiting if not session.loading]
        if failed and time.monotonic() > deadline:
            message = "; ".join(dict.fromkeys(map(str, failed)))
            if not controller.tenants:
                raise (BadRequest if isinstance(failed[0], BadRequest) else SwitchError)(message)
            log.warning("%s; going on with the other switches", message)
            return
        time.sleep(0.02)


@contextlib.contextmanager
def _repeating(interval_s: float, step: Callable[[], None]) -> Iterator[None]:
    """Sleeps a full interval between steps, so that a late step is never followed by a burst."""
    stopped = threading.Event()

    def loop() -> None:
        complaint = None
        while not stopped.wait(interval_s):
            try:
                step()
                complaint = None
            except Exception as error:  # A full disk, say, must not end probing for good.
                if str(error) != complaint:
                    log.error("%s", error, exc_info=not isinstance(error, ControllerError | OSError))
                complaint = str(error)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(10)


def read_topology(source: str) -> Topology:
    """As `topologies.load`, and also the JSON of `Topology.to_dict`, which is how the lab passes its own."""
    if source.endswith(".json"):
        content = read_json(Path(source))
        if isinstance(content, dict) and {"version", "links", "skipped"} <= content.keys():
            return Topology.from_dict(content)
    return topologies.load(source)
