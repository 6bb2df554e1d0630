"""The topology as it is now: each link's settings and health, and the paths and queues that follow."""

from __future__ import annotations

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from switchsum.controller.errors import BadRequest
from switchsum.controller.plan.graph import SwitchGraph
from switchsum.controller.plan.link_state import Health as Health
from switchsum.controller.plan.link_state import LinkName as LinkName
from switchsum.controller.plan.link_state import LinkState as LinkState
from switchsum.controller.plan.link_state import Tree
from switchsum.controller.plan.options import FabricOptions
from switchsum.controller.plan.weights import PATH_TURNS, weigh
from switchsum.hostlib.description import PACKET_OVERHEAD_BYTES, WORD_BYTES, words_for_mtu
from switchsum.p4src import layout
from switchsum.topologies import Host, Topology
from switchsum.topologies.model import KB, hops_from

ETHERNET_BYTES = 14
SLACK_S = 0.009  # Above the bursts in which a lone tenant of a lab sends, so that those are not marked.
MARK_FRAMES = 6
MARK_ROUND_TRIPS = 0.7
ROUND_TRIP_LINKS = 8  # Between two racks of a leaf-spine fabric.
LEAST_BUFFER_BYTES = 512 * KB
MOST_BUFFER_BYTES = 2**32 - 2  # The P4 program takes sizes of 32 bits.
BUFFER_S = 0.02  # At the usual slack, as is the next.
SLOT_LIFETIME_S = 4.0  # Far longer than a rank's longest resend timer.
SLOT_LIFETIME_ROUND_TRIPS = 200


@dataclass(frozen=True, eq=False)
class Fabric:
    """Never changed in place, and hashed by identity, so whatever is derived from one can be cached."""

    topology: Topology
    links: Mapping[LinkName, LinkState]
    hash_seed: int = 0
    seed: int | None = None  # Of the injected loss.
    slack_s: float = SLACK_S  # What a busy machine adds to a round trip.
    host_delay_s: float = 0.0  # A round trip's time inside hosts.
    joins_peers: bool = True  # Whether the P4 program carries packets between ranks.
    ack_priority: int = 0

    @classmethod
    def of(
        cls, topology: Topology, *, slack_s: float = SLACK_S, host_delay_s: float = 0.0, **options: Any
    ) -> Fabric:
        """A healthy fabric. The options are those of `FabricOptions`."""
        chosen = FabricOptions(**options)
        topology = chosen.settle(topology)
        links = {
            (link.a, link.b): LinkState(
                link.mbit or 0.0,
                link.loss or 0.0,
                delay_us=round((link.delay_ms or 0.0) * 1000, 6),
                queue_kb=link.queue_kb,
                mark_kb=link.mark_kb,
            )
            for link in topology.links
        }
        return cls(topology, {}, chosen.hash_seed, chosen.seed, slack_s, host_delay_s).with_links(links)

    def with_links(self, changed: Mapping[LinkName, LinkState]) -> Fabric:
        """Raises BadRequest for a queue that cannot work."""
        for (a, b), state in changed.items():
            if state.queue_kb is None:
                continue
            queue = f"queue_kb is {state.queue_kb:g} between {a} and {b}"
            if state.queue_kb * KB < self.frame_bytes:
                raise BadRequest(f"{queue}, which is less than one packet of {self.frame_bytes} bytes")
            if state.mark_kb is not None and state.mark_kb > state.queue_kb:
                raise BadRequest(f"{queue}, so the queue would never reach the mark_kb of {state.mark_kb:g}")
        return dataclasses.replace(self, links={**self.links, **changed})

    @property
    def frame_bytes(self) -> int:
        return self.topology.mtu + ETHERNET_BYTES

    @cached_property
    def graph(self) -> SwitchGraph:
        """The present routes, on a fabric that is not leaf-spine."""
        return SwitchGraph(self.topology, self.links)

    @cached_property
    def cabling(self) -> SwitchGraph:
        """Its routes if every link were well, and as wide as any other."""
        return SwitchGraph(self.topology, dict.fromkeys(self.links, LinkState()))

    @cached_property
    def round_trip_links(self) -> int:
        return self.round_trip_links_among([leaf.name for leaf in self.topology.leaves])

    def round_trip_links_among(self, leaves: Sequence[str]) -> int:
        """How many links the longest round trip between their hosts crosses; `ROUND_TRIP_LINKS` at least."""
        if self.topology.is_leaf_spine:
            return ROUND_TRIP_LINKS
        hops = (hops_from([leaf], self.topology.neighbours) for leaf in leaves)
        return max(ROUND_TRIP_LINKS, 2 * (2 + max(own[leaf] for own in hops for leaf in leaves)))

    @cached_property
    def delay_s(self) -> float:
        """The longest round trip between two hosts, of a packet with no length."""
        return self.delay_among(self.topology.hosts)

    def delay_among(self, hosts: Iterable[Host]) -> float:
        return self._longest_round_trip(hosts, lambda state: state.delay_us / 1e6)

    @cached_property
    def round_trip_s(self) -> float:
        """The longest round trip of a full packet, through empty queues."""

        def crossing_s(state: LinkState) -> float:
            return state.delay_us / 1e6 + (state.mbit and self.frame_bytes / state.bytes_per_s)

        # Probes also cross the links that are on no shortest path.
        probed = () if self.topology.is_leaf_spine else self.links.values()
        return max(
            [self._longest_round_trip(self.topology.hosts, crossing_s), *(2 * crossing_s(s) for s in probed)]
        )

    @cached_property
    def packets_in_flight(self) -> float:
        """The full aggregation packets that the fastest host sends during `delay_s`."""
        fastest = max(self.links[host.name, host.leaf].bytes_per_s for host in self.topology.hosts)
        return (
            fastest * self.delay_s / (words_for_mtu(self.topology.mtu) * WORD_BYTES + PACKET_OVERHEAD_BYTES)
        )

    @property
    def slot_lifetime_s(self) -> float:
        return max(SLOT_LIFETIME_S * self.slack_s / SLACK_S, SLOT_LIFETIME_ROUND_TRIPS * self.round_trip_s)

    def mark_bytes(self, name: LinkName) -> int:
        """The depth above which this link's switch ports mark."""
        state = self.links[name]
        if state.mark_kb is not None:
            return round(state.mark_kb * KB)
        # Packets count at this link's own rate, so that one slow link does not raise every other's threshold.
        in_flight = state.bytes_per_s * self.delay_s + self.round_trip_links * self.frame_bytes
        wanted = max(
            MARK_FRAMES * self.frame_bytes, state.bytes_per_s * self.slack_s, MARK_ROUND_TRIPS * in_flight
        )
        return round(min(wanted, (MOST_BUFFER_BYTES if state.queue_kb is None else state.queue_kb * KB) / 2))

    def buffer_bytes(self, name: LinkName) -> int:
        """The most that each of this link's switch ports queues."""
        state = self.links[name]
        if state.queue_kb is not None:
            return round(state.queue_kb * KB)
        for_slack = round(state.bytes_per_s * BUFFER_S * self.slack_s / SLACK_S)
        return min(max(LEAST_BUFFER_BYTES, for_slack, 2 * self.mark_bytes(name)), MOST_BUFFER_BYTES)

    def spines_between(self, source: str, target: str) -> tuple[str, ...]:
        """The spines that traffic between two leaves can use, in the topology's order.

        An absent spine is used only when there is no other, so that jobs wait for it rather than fail.
        """
        for usable in ({Health.UP}, {Health.UP, Health.ABSENT}):
            spines = tuple(
                spine.name
                for spine in self.topology.spines
                if {self._health(source, spine.name), self._health(target, spine.name)} <= usable
            )
            if spines:
                return spines
        return ()

    def turns_between(self, source: str, target: str, most: int = PATH_TURNS) -> tuple[str, ...]:
        """The next switches toward the leaf `target`, in turn: wide paths more often, and sick ones never."""
        if not self.topology.is_leaf_spine:
            return self.graph.toward(target).get(source, ())
        spines = self.spines_between(source, target)
        paths = [(self.links[source, spine], self.links[target, spine]) for spine in spines]
        room = layout.PATH_GROUPS * layout.SPINES // len(self.topology.leaves)
        return tuple(spines[turn] for turn in weigh(paths, min(most, room)))

    def trees(self, root: str, leaves: Sequence[str]) -> list[Tree]:
        """Multicast trees from `root` to those of `leaves` that it can reach, to be taken in turn.

        Wide trees are repeated, and there is at least one.
        """
        trees = (self._spine_trees if self.topology.is_leaf_spine else self.graph.trees)(root, leaves)
        links = [[self.links.get((a, b)) or self.links[b, a] for a, b in tree] for tree in trees]
        return [trees[turn] for turn in weigh(links, layout.SPINES)] or [[]]

    def _spine_trees(self, root: str, leaves: Sequence[str]) -> list[Tree]:
        """Each spine that reaches all leaves is a tree. Failing that, others serve those that it cannot."""
        reach = {leaf: self.turns_between(root, leaf, layout.SPINES) for leaf in leaves if leaf != root}
        reach = {leaf: spines for leaf, spines in reach.items() if spines}
        useful = [s.name for s in self.topology.spines if any(s.name in spines for spines in reach.values())]
        whole = [spine for spine in useful if all(spine in spines for spines in reach.values())]
        trees: list[dict[str, list[str]]] = []  # The leaves that each spine serves.
        for turn, first in enumerate(whole or useful):
            tree: dict[str, list[str]] = {}
            for leaf, spines in reach.items():
                spine = next((s for s in (first, *tree) if s in spines), spines[turn % len(spines)])
                tree.setdefault(spine, []).append(leaf)
            if tree not in trees:
                trees.append(tree)
        return [[(root, s) for s in tree] + [(s, leaf) for s in tree for leaf in tree[s]] for tree in trees]

    def salt(self, source: str, target: str | None = None) -> int:
        """What a switch salts its hash with toward a leaf, or, without one, to choose a tree."""
        digest = hashlib.sha256(f"{self.hash_seed} {source} {target or ''}".encode()).digest()
        return int.from_bytes(digest[:4])

    def loss_seed(self, source: str, target: str) -> int:
        """What seeds the loss in one direction of a link. It is never 0, which a switch takes as unseeded."""
        return int.from_bytes(hashlib.sha256(f"loss {self.seed} {source} {target}".encode()).digest()[:8]) | 1

    def _longest_round_trip(self, hosts: Iterable[Host], crossing_s: Callable[[LinkState], float]) -> float:
        """A path turns at one switch, so the longest joins some switch's two longest branches."""
        branches: dict[str, list[float]] = defaultdict(list)
        for host in set(hosts):
            branches[host.leaf].append(crossing_s(self.links[host.name, host.leaf]))
        across = []
        if self.topology.is_leaf_spine:
            for link in self.topology.uplinks:
                if link.a in branches:
                    branches[link.b].append(max(branches[link.a]) + crossing_s(self.links[link.a, link.b]))
        else:
            crossings = {(k.a, k.b): crossing_s(self.links[k.a, k.b]) for k in self.topology.uplinks}
            crossings |= {(b, a): seconds for (a, b), seconds in crossings.items()}
            for target, own in branches.items():
                far = self.cabling.fold(target, max(own), lambda edge, seconds: seconds + crossings[edge])
                across += [far[leaf] + max(branches[leaf]) for leaf in branches if leaf != target]
        within = [sum(sorted(own)[-2:]) for own in branches.values() if len(own) > 1]
        return self.host_delay_s + 2 * max(within + across, default=0.0)

    def _health(self, leaf: str, spine: str) -> Health:
        state = self.links.get((leaf, spine))
        return state.health if state else Health.DOWN
