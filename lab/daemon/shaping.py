"""Rates, queues, delays and cuts: in the embedded switch's own ports, and otherwise as `tc` disciplines."""

from __future__ import annotations

import json
import subprocess
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from switchsum.controller.plan.fabric import Fabric, LinkName
from switchsum.lab.daemon.network import TOOL_TIMEOUT_S, LabNetwork, batch
from switchsum.lab.directory import LabDirectory
from switchsum.lab.errors import LabError, LabUsageError
from switchsum.lab.offloads import LEAST_MBIT
from switchsum.lab.options import LabSettings, interface_name, prepare_program
from switchsum.topologies import Topology
from switchsum.topologies.model import KB

BURST_S = 0.004  # With less, most frames leave on a timer of their own, which costs more than the frame.
HOST_QUEUE_BYTES = 4 << 20  # Deep, since a host's sockets push back long before it fills.
DELAY_LINE_PACKETS = 100_000
LEAST_TRAIN_BYTES = 1 << 16


@dataclass(frozen=True)
class LinkEnd:
    link: LinkName
    node: str
    port: int
    peer: str
    is_host: bool
    faces_host: bool

    @property
    def interface(self) -> str:
        return interface_name(self.node, self.port)


def link_ends(topology: Topology) -> Iterator[LinkEnd]:
    for link in topology.links:
        name, of_host = (link.a, link.b), not topology.is_uplink(link)
        yield LinkEnd(name, link.a, link.a_port, link.b, is_host=of_host, faces_host=False)
        yield LinkEnd(name, link.b, link.b_port, link.a, is_host=False, faces_host=of_host)


def _burst_bytes(fabric: Fabric, link: LinkName) -> int:
    """A burst lands in the next queue at once, and must not reach its threshold alone."""
    wanted = min(round(fabric.links[link].bytes_per_s * BURST_S), fabric.mark_bytes(link) // 2)
    return max(2 * fabric.frame_bytes, wanted)


def port_settings(fabric: Fabric, end: LinkEnd, offloads: bool) -> dict[str, Any]:
    """For a port of the embedded switch. A leaf holds both directions' delay of a host's link."""
    state, buffer_bytes = fabric.links[end.link], fabric.buffer_bytes(end.link)
    # On a link that was slowed, a whole train would arrive long before its time.
    least_bytes = 0 if 0 < state.mbit < LEAST_MBIT else LEAST_TRAIN_BYTES
    train_bytes = min(max(least_bytes, _burst_bytes(fabric, end.link)), buffer_bytes // 2)
    return {
        "mbit": state.mbit,
        "buffer_bytes": buffer_bytes,
        "delay_us": state.delay_us,
        "arrival_delay_us": state.delay_us if end.faces_host else 0,
        "arrival_mbit": state.mbit if end.faces_host and not offloads and state.mbit < LEAST_MBIT else 0,
        "train_bytes": train_bytes if offloads else 0,
    }


def disciplines(fabric: Fabric, end: LinkEnd, up: bool, bmv2_limit_bytes: int | None) -> list[str]:
    """The `tc` commands for one end. Each kind has its own handle, so that any can replace any other.

    `bmv2_limit_bytes` is the most that BMv2 can queue without blocking, and None on the embedded switch.
    """
    state, root = fabric.links[end.link], f"qdisc replace dev {end.interface} root"
    if bmv2_limit_bytes is not None and (state.queue_kb or 0) * KB > bmv2_limit_bytes:
        raise LabUsageError(
            f"queue_kb is {state.queue_kb:g}, and BMv2's send buffers hold {bmv2_limit_bytes // KB} KB here; "
            "use the embedded switch"
        )
    if not up:
        # It tells the sender nothing. After a full queue's drops, a host's TCP gives up within 8 s.
        return [f"{root} handle 3: blackhole"]
    if end.is_host:
        limit = HOST_QUEUE_BYTES
    elif bmv2_limit_bytes is None:
        return [f"{root} handle 6: noqueue"]
    else:
        limit = min(bmv2_limit_bytes, fabric.buffer_bytes(end.link))
    burst = _burst_bytes(fabric, end.link)
    bucket = f"tbf rate {round(state.mbit * 1e6)}bit burst {burst} limit {limit}"
    if state.delay_us and bmv2_limit_bytes is not None:
        inner = f"4: {bucket}" if state.mbit else f"5: pfifo limit {DELAY_LINE_PACKETS}"
        return [
            f"{root} handle 2: netem delay {round(state.delay_us)}us limit {DELAY_LINE_PACKETS}",
            f"qdisc replace dev {end.interface} parent 2:1 handle {inner}",
        ]
    return [f"{root} handle 1: {bucket}" if state.mbit else f"{root} handle 6: noqueue"]


class Shaper:
    """Makes a lab's links match a `Fabric`, and reads their queues. For one thread at a time."""

    def __init__(
        self, settings: LabSettings, directory: LabDirectory, network: LabNetwork, bmv2_limit_bytes: int
    ) -> None:
        self._network, self._offloads = network, settings.offloads
        self._limit_bytes = bmv2_limit_bytes if settings.switch == "bmv2" else None
        self._ends = list(link_ends(settings.topology))
        self._applied: dict[LinkEnd, list[str]] = {}
        self._earlier_drops: Counter[str] = Counter()
        self._any_cut = False
        self._ports: dict[LinkEnd, Any] = {}
        if settings.switch == "embedded":
            from switchsum.softswitch import shared_ports

            shared = {s.name: shared_ports(directory.ports(s.name)) for s in settings.topology.switches}
            self._ports = {end: shared[end.node][end.port] for end in self._ends if not end.is_host}
            stamps_at_enqueue = not prepare_program(settings.program).counts_marks
            for port in self._ports.values():
                port.stamps_at_enqueue = stamps_at_enqueue

    def apply(self, fabric: Fabric, cut: Collection[LinkName] = ()) -> None:
        """All links are looked at, since one link's delay moves the others' default buffers."""
        wanted = {end: disciplines(fabric, end, end.link not in cut, self._limit_bytes) for end in self._ends}
        commands: dict[str | None, list[str]] = defaultdict(list)
        for end, lines in wanted.items():
            if lines != self._applied.get(end):
                self._applied.pop(end, None)  # Unknown, should `tc` fail half way.
                commands[end.node if end.is_host else None] += lines
        before = self._root_queues()
        self._any_cut = bool(cut)
        try:
            for node, lines in commands.items():
                self._network.inside(node, partial(batch, "tc", lines))
        except LabError as error:
            if " netem " in str(error):
                raise LabError(
                    f"on BMv2, a link's delay needs the kernel's sch_netem; use the embedded switch: {error}"
                ) from None
            raise LabError(f"cannot shape the links: {error}") from None
        finally:
            after = self._root_queues()
            for interface, queue in before.items():
                if queue["handle"] != after.get(interface, {}).get("handle"):  # A new queue counts from 0.
                    self._earlier_drops[interface] += queue["drops"]
        self._applied = wanted
        for end, port in self._ports.items():
            port.configure(**port_settings(fabric, end, self._offloads))

    def queues(self) -> Iterator[tuple[LinkEnd, dict[str, Any]]]:
        """Each end's depth, peak and drops. A host's own queue is out of sight."""
        shown = self._root_queues()
        for end in self._ends:
            queue, port = shown.get(end.interface, {}), self._ports.get(end)
            dropped = self._earlier_drops[end.interface] + queue.get("drops", 0)
            counts = {
                "queue_bytes": port.depth_bytes if port else queue.get("backlog", 0),
                "peak_queue_bytes": port.peak_bytes if port else None,
                "overflowed": dropped + (port.dropped if port else 0),
            }
            yield end, counts

    def _root_queues(self) -> dict[str, dict[str, Any]]:
        """What `tc` has on the switches' ports, by interface. On the embedded switch that is only cuts."""
        if self._ports and not self._any_cut:
            return {}
        shown = subprocess.run(
            ["tc", "-s", "-j", "qdisc", "show"], capture_output=True, timeout=TOOL_TIMEOUT_S
        )
        return {queue["dev"]: queue for queue in json.loads(shown.stdout) if queue.get("root")}
