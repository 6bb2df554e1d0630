"""A whole fabric on the virtual clock, in this process. `Lab(clock="virtual")` is its public face."""

from __future__ import annotations

import dataclasses
import functools
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from switchsum import p4src
from switchsum.controller.errors import BadRequest
from switchsum.controller.plan import admission
from switchsum.controller.plan.fabric import Fabric, LinkName
from switchsum.controller.plan.links import changed_link
from switchsum.controller.plan.options import FabricOptions
from switchsum.controller.plan.planner import Plan
from switchsum.controller.plan.policies import Policy
from switchsum.hostlib import Job
from switchsum.simulator.clock import VirtualClock
from switchsum.simulator.control import VirtualController
from switchsum.simulator.hosts import HostModel, VirtualHost
from switchsum.simulator.network import PS_A_SECOND, Cable, EventNetwork
from switchsum.simulator.rank import VirtualEngine
from switchsum.simulator.switch import VirtualSwitch
from switchsum.softswitch.compiler.program import Bmv2Program
from switchsum.softswitch.runtime.links import PortState
from switchsum.topologies import Topology


class CableEnd(NamedTuple):
    """One direction of a link, from its sender's side."""

    node: str
    peer: str
    cable: Cable
    port: PortState


@functools.lru_cache(maxsize=4)
def _parsed(program: p4src.Program) -> tuple[Bmv2Program, bool, bool, bool, bool]:
    abilities = (program.seeds_loss, program.counts_marks, program.joins_peers, program.expedites_acks)
    return Bmv2Program(program.json_path), *abilities


class VirtualFabric:
    """`topology` is settled. Every random draw follows from `options.seed`."""

    def __init__(
        self,
        topology: Topology,
        options: FabricOptions,
        policy: Policy,
        program: p4src.Program,
        model: HostModel,
    ) -> None:
        self.topology = topology
        parsed, seeds_loss, self._marks_at_enqueue, joins_peers, expedites_acks = _parsed(program)
        draw = random.Random(options.seed or 0)
        slowest_mbit = min(_shaped(link.mbit) for link in topology.links if not topology.is_uplink(link))
        in_hosts_s = (2 * model.delay_us + model.coalescing_us(slowest_mbit)) / 1e6
        seed = options.seed if seeds_loss else None
        self._links = Fabric.of(
            topology, slack_s=0, host_delay_s=in_hosts_s, hash_seed=options.hash_seed, seed=seed
        )
        ack_priority = options.ack_queue(expedites_acks, has_queues=True)
        self._links = dataclasses.replace(self._links, joins_peers=joins_peers, ack_priority=ack_priority)
        network = self.network = EventNetwork(
            2 * len(topology.switches) + len(topology.hosts), draw.getrandbits(64)
        )
        self.clock = VirtualClock(network)
        self._captures: dict[Path, int] = {}
        self.switches = {
            switch.name: VirtualSwitch(network, node, switch.name, parsed, draw.getrandbits(62))
            for node, switch in enumerate(topology.switches)
        }
        self.hosts = {
            host.name: VirtualHost(
                network, node, host, topology.mtu, model, self._links.links[host.name, host.leaf].mbit
            )
            for node, host in enumerate(topology.hosts, len(self.switches))
        }
        self._ends = {
            (link.a, link.b): self._lay(link.a, link.a_port, link.b, link.b_port) for link in topology.links
        }
        for switch in self.switches.values():
            switch.start()
        self._configure()
        plan = Plan(self._links, policy, options.slots(topology))
        self.controller = VirtualController(
            plan, options.policy, self.clock, network, (self.switches, self.hosts), draw
        )

    def close(self) -> None:
        for task in list(self.clock.tasks):
            self.clock.kill(task)
        try:
            self.flush_captures(close=True)
        finally:
            self.network.close()

    def connect(
        self,
        tenant: str,
        rank: int,
        timeout: float = 600,
        congestion: str | None = None,
        on_stall: str = "warn",
    ) -> Job:
        """What `hostlib.connect` is to a process. Each rank calls it in a task of its own."""
        admission.find(self.controller.plan.tenants, tenant)
        job = self.controller.jobs[tenant]
        return Job(job.watch, rank, timeout, congestion, on_stall, functools.partial(VirtualEngine, job))

    def check_link(self, a: str, b: str, **settings: float | None) -> LinkName:
        name, state = changed_link(self._links, a, b, **settings)
        _shaped(state.mbit)
        return name

    def link(self, a: str, b: str, up: bool | None = None, **settings: float | None) -> LinkName:
        name = self.check_link(a, b, **settings)
        if any(value is not None for value in settings.values()):
            self._links = self._links.with_links(dict([changed_link(self._links, a, b, **settings)]))
            self._configure()
            self.controller.set_link(a, b, **settings)
        for end in self._ends[name] if up is not None else ():
            end.cable.cut = not up
        self.controller.stir()
        return name

    def is_up(self, name: LinkName) -> bool:
        return not self._ends[name][0].cable.cut

    def disturb(self, a: str, b: str, *, duplicate: float = 0, reorder: float = 0, by_s: float = 0) -> None:
        """Have a link deliver that percentage of its frames twice, and that percentage up to `by_s` late."""
        for end in self._ends[self.check_link(a, b)]:
            end.cable.duplicate_ppm, end.cable.reorder_ppm = round(duplicate * 1e4), round(reorder * 1e4)
            end.cable.reorder_ps = round(by_s * PS_A_SECOND)

    def kill(self, node: str) -> None:
        """A switch, `controller` or `server:TENANT`."""
        kind, _, tenant = node.partition(":")
        if node in self.switches:
            self.switches[node].kill()
        elif node == "controller":
            self.controller.running = False
        elif kind == "server" and tenant in self.controller.jobs:
            job = self.controller.jobs[tenant]
            server, job.server = job.server, None
            if server:
                server.stop()
        else:
            raise BadRequest(f"there is no node {node!r}; expected a switch, controller or server:TENANT")
        self.controller.stir()

    def restart(self, node: str) -> None:
        """A switch comes back empty, and is programmed at once if the controller runs."""
        self.kill(node)
        if node in self.switches:
            self.switches[node].start()
        elif node == "controller":
            self.controller.running = True
        else:
            self.controller.start_server(node.partition(":")[2])
        if self.controller.running:
            self.controller.reconcile()

    def traffic(self) -> dict[str, dict[str, dict[str, Any]]]:
        sent: dict[str, dict[str, dict[str, Any]]] = {}
        for node, peer, cable, port in self._each_end():
            sent.setdefault(node, {})[peer] = {
                "bytes": port.sent_bytes,
                "packets": port.sent_packets,
                "overflowed": port.dropped + cable.dropped_by_cut,
                "queue_bytes": port.depth_bytes,
                "peak_queue_bytes": port.peak_bytes,
            }
        return sent

    def capture(self, folder: Path) -> None:
        """Write both directions of each link to a file, with virtual timestamps."""
        for (a, b), ends in self._ends.items():
            path = folder / f"{a}-{b}.pcap"
            if not (file := self.network.library.capture_open(os.fsencode(path))):
                raise BadRequest(f"cannot write the capture {path}")
            self._captures[path] = ends[0].cable.capture = ends[1].cable.capture = file

    def flush_captures(self, close: bool = False) -> None:
        failed = [
            path for path, file in self._captures.items() if self.network.library.capture_flush(file, close)
        ]
        if close:
            self._captures.clear()
        if failed:
            raise OSError(f"the capture {failed[0]} could not be written; is the disk full?")

    def _each_end(self) -> Iterator[CableEnd]:
        return (end for ends in self._ends.values() for end in ends)

    def _lay(self, a: str, a_port: int, b: str, b_port: int) -> tuple[CableEnd, CableEnd]:
        def end(name: str, number: int, peer: str, peer_port: int) -> CableEnd:
            if host := self.hosts.get(name):
                cable, port = host.cable, host.port
            else:
                cable, port = self.switches[name].cables[number], self.switches[name].ports[number]
            cable.node = (self.hosts.get(peer) or self.switches[peer]).node
            cable.port, cable.connected = peer_port, 1
            return CableEnd(name, peer, cable, port)

        return end(a, a_port, b, b_port), end(b, b_port, a, a_port)

    def _configure(self) -> None:
        for name, ends in self._ends.items():
            state, buffer_bytes = self._links.links[name], self._links.buffer_bytes(name)
            for end in ends:
                end.port.configure(
                    mbit=_shaped(state.mbit), buffer_bytes=buffer_bytes, delay_us=state.delay_us
                )
                end.port.stamps_at_enqueue = not self._marks_at_enqueue


def _shaped(mbit: float | None) -> float:
    if not mbit:
        raise BadRequest("on the virtual clock every link needs a rate, since no CPU limits an unshaped one")
    return mbit
