"""What drives a rank's cores under either clock. A subclass supplies time, packets and waiting."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from switchsum.hostlib.description import CONGESTION_CONTROLS, Endpoint, JobDescription, rule_fault
from switchsum.hostlib.errors import ArgumentError, ClosedError, PeerError, SwitchsumError
from switchsum.hostlib.flows.context import Context, FlowTransport
from switchsum.hostlib.protocol import wire
from switchsum.hostlib.protocol.calls import CallNames, RankCore
from switchsum.hostlib.protocol.collectives import Caller, Collective
from switchsum.hostlib.protocol.congestion import first_window, window_limit
from switchsum.hostlib.protocol.destinations import DatagramSender, Destination, to_rank
from switchsum.hostlib.protocol.messages import Message, name_server
from switchsum.hostlib.protocol.stalls import Phase, Wait
from switchsum.hostlib.protocol.steering import Steering
from switchsum.hostlib.protocol.timers import Floors
from switchsum.hostlib.rank.alarm import Alarm, HostProbes
from switchsum.hostlib.user_rules import load_congestion, load_path_rule
from switchsum.hostlib.watch import Watch

TICK_S = 0.1
IDLE_TICK_S = 0.25
GOODBYE_S = 2.0
ON_STALL = ("warn", "raise")

log = logging.getLogger("switchsum")


@dataclass(frozen=True)
class JobOptions:
    timeout_s: float
    congestion: str | None  # None leaves it to the job description.
    on_stall: str

    def __post_init__(self) -> None:
        check_timeout(self.timeout_s)
        if self.on_stall not in ON_STALL:
            raise ArgumentError(
                f"on_stall (or SWITCHSUM_ON_STALL) is {self.on_stall!r}; expected 'warn' or 'raise'"
            )
        if self.congestion is not None and (
            fault := rule_fault("congestion", self.congestion, CONGESTION_CONTROLS)
        ):
            raise ArgumentError(fault)


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
        raise ArgumentError(f"timeout is {timeout!r}; expected a positive number of seconds")


class CallFuture(Future[Any]):
    """`call` names the collective alike on all ranks, so it can name a stream for calls that follow."""

    call: str


class RankDriver(ABC):
    """A subclass's constructor returns once every rank has joined."""

    run: int
    _datagrams: DatagramSender

    def __init__(
        self, watch: Watch, rank: int, options: JobOptions, floors: Floors, probes: HostProbes, capacity: int
    ) -> None:
        """`capacity` is the most packets that this host can have in flight."""
        description = watch.current()
        self._watch, self.timeout_s = watch, options.timeout_s
        self._floors, self._capacity = floors, capacity
        self._place = description.ranks[rank]
        window = (self._limit(description), first_window(description))
        new_control = load_congestion(options.congestion or description.congestion)
        self._adaptive = description.adaptive
        steering = Steering(load_path_rule(description.multipath), self._send) if self._adaptive else None
        self.core = RankCore(description, rank, lambda: new_control(*window), self._send, floors, steering)
        self._followed: JobDescription | None = None
        self._to_server: tuple[Destination, ...] = ()
        # By rank, for gradients and for results, once an exchange needs them.
        self._to_owners: tuple[Destination, ...] = ()
        self._to_ranks: list[Destination] = []
        self._warned_of_crowding = False
        self.alarm = Alarm(self.core.inquiry, watch, rank, options.on_stall == "raise", probes)
        self._names = CallNames()
        self._lock = threading.Lock()
        self._farewell: Message | None = None
        self._fault: SwitchsumError | None = None
        self.failure: SwitchsumError | None = None
        self._started_at = self.now()

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def spawn(self, function: Callable[[], Any]) -> Future[Any]: ...

    @abstractmethod
    def open_flows(self, context: Context) -> FlowTransport: ...

    @property
    @abstractmethod
    def in_callback(self) -> bool:
        """Whether the caller runs on the driver's own behalf, and so must not wait for it."""

    def caller(self) -> Caller | None:
        return None

    def abandon(self) -> None:
        """In a forked child."""
        self._lock = threading.Lock()
        self.failure = ClosedError("this job belongs to the process that this one was forked from")

    def submit(self, collective: Collective, names: CallNames | None = None) -> CallFuture:
        future = collective.future = self._future(collective.name)
        future.set_running_or_notify_cancel()  # The other ranks count on it, so it cannot be cancelled.
        self._enqueue(collective, names or self._names)
        return future

    def call(self, collective: Collective) -> Any:
        """Submit it, and wait for its result."""
        return self.submit(collective).result()

    def track(self, wait: Wait | None, payload_bytes: int = 0) -> None:
        """Add a call that something else carries, and forget those that are over."""
        self.count(payload_bytes)
        with self._lock:
            earlier = self.core.elsewhere  # Outlives the lock: to free a call may run foreign code.
            self.core.elsewhere = [each for each in (*earlier, wait) if each and not each.done()]

    def count(self, payload_bytes: int) -> None:
        with self._lock:
            self.core.other_bytes += payload_bytes

    def check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)

    def stop(self, why: str | None) -> None:
        """Without a reason, finish what was submitted and leave. With one, fail the other ranks at once."""
        with self._lock:
            if self.failure is None:
                self._farewell = {"type": "bye"} if why is None else {"type": "abort", "why": why}
                self._wake()
        if not self.in_callback:
            self._await_end(None if why is None else GOODBYE_S)  # The calls' own deadlines bound the first.

    def fail(self, error: SwitchsumError) -> None:
        with self._lock:
            if self.failure is None and self._fault is None:
                self._fault = error
                self._wake()

    @abstractmethod
    def _future(self, call: str) -> CallFuture: ...

    @abstractmethod
    def _send(self, message: Message, data: bytes) -> None: ...

    @abstractmethod
    def _wake(self) -> None: ...

    @abstractmethod
    def _await_end(self, timeout_s: float | None) -> None: ...

    @abstractmethod
    def _say_goodbye(self, farewell: Message) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    def _enqueue(self, collective: Collective, names: CallNames) -> None:
        with self._lock:
            self.check()
            collective.future.call = names.next(collective.stream)
            self.core.submit(collective)
            self._wake()

    def _goes_on(self) -> bool:
        farewell = self._farewell  # Read first: a fault that came before it must not be missed.
        if self._fault is not None:
            raise self._fault
        return farewell is None or (farewell["type"] == "bye" and self.core.busy)

    def _hear(self, messages: Iterable[tuple[Message, bytes]], ended: bool = False) -> None:
        for message, data in messages:
            if failure := self._watch.failure_in(message):
                self._complete()
                raise failure
            self.core.hear(message, data, self.now())
        if ended:
            self._complete()
            self._watch.check_admitted(fresh=True)
            raise PeerError(f"{name_server(self._watch.current())} died")

    def _complete(self) -> None:
        if self.core.crowded_out and not self._warned_of_crowding:
            self._warned_of_crowding = True
            log.warning(
                "switchsum: the hosts finish %s, since a leaf has room for %d of a job's groups at once",
                self.core.crowded_out,
                wire.CHANNELS,
            )
        for collective in self.core.finished():
            if collective.error is None:
                collective.future.set_result(collective.result)
            else:
                collective.future.set_exception(collective.error)

    def _transmit(self, now: float) -> None:
        if self.core.peers.exchanges:
            self._transmit_to_peers(now)
        data, datagrams = self.core.data, self._datagrams
        packets, run = data.dispatch(now)
        if packets:
            datagrams.send(
                [(data.path(n, n, packet, now), packet) for n, packet in packets], *self._to_server
            )
        if run:
            datagrams.send_run(data.table, run, self._to_server)

    def _transmit_to_peers(self, now: float) -> None:
        description, outbox = self._followed, self.core.peers.transmit(now)
        assert description
        if not self._to_owners:
            self._to_owners = self._toward(description, description.ranks)
            self._to_ranks = [to_rank(description, rank) for rank in range(len(description.ranks))]
        for rank, packets in outbox.results.items():
            self._datagrams.send(packets, self._to_ranks[rank])
        for rank, packets in outbox.gradients.items():
            self._datagrams.send(packets, self._to_owners[rank])
        for table, run in outbox.runs:
            self._datagrams.send_run(table, run, self._to_owners)

    def _toward(self, description: JobDescription, hosts: Iterable[Endpoint]) -> tuple[Destination, ...]:
        """Where gradients go that these hosts finish."""
        listed = dict.fromkeys if self._adaptive else tuple  # A rule needs no repeats for a path's weight.
        ports = {
            route.target: [path.gradient_port for path in listed(route.paths)]
            for route in description.routes
            if route.source == self._place.leaf
        }
        return tuple(
            Destination.of(host, description.server_port, description, ports.get(host.leaf, ()))
            for host in hosts
        )

    def _limit(self, description: JobDescription) -> int:
        beside_server = self._place.leaf == description.server.leaf
        return min(self._capacity, window_limit(description, self._floors, beside_server))

    def _follow(self) -> None:
        """Take up what the controller has changed."""
        self._watch.check_admitted()
        if (description := self._watch.current()) is self._followed:
            return
        self._followed, limit = description, self._limit(description)
        self.core.follow(description)
        # On a busy machine, an exchange's window has to outlast the owner's pauses too.
        among_peers = min(limit + limit // 3 * bool(self._floors.window_s), self._capacity, wire.CHANNEL_RING)
        for control in self.core.controls:
            control.resize(limit if control is self.core.data.control else among_peers)
        self._to_server, self._to_owners = self._toward(description, [description.server]), ()

    def _tick(self, now: float) -> float:
        """Returns when it is next due."""
        self._follow()
        self.track(None)
        self.core.tick(now, self.timeout_s)
        wait, description = self.core.inquiry.wait, self._watch.current()
        if wait is not None and wait.phase is not Phase.ELSEWHERE:
            self._watch.check_paths((rank.leaf for rank in description.ranks), description.server.leaf)
        self.alarm.tick(now, self.timeout_s, self._started_at)
        return now + (
            TICK_S if self.core.busy or self.core.elsewhere or self.core.run is None else IDLE_TICK_S
        )

    def _end(self, error: Exception | None) -> None:
        failure = error or ClosedError("the job is closed")
        if not isinstance(failure, SwitchsumError):
            failure = SwitchsumError(f"the library failed: {error!r}")
            failure.__cause__ = error
        farewell = self._farewell if isinstance(failure, ClosedError) else None
        self._say_goodbye(
            {**(farewell or {"type": "abort", "why": str(failure)}), "report": self.core.report()}
        )
        self.alarm.clear()
        with self._lock:
            self.failure = failure
            self._close()
        for collective in self.core.abandoned():
            collective.future.set_exception(failure)
