"""Turns a batch of messages into pieces, each with the source ports that put it on its path."""

from __future__ import annotations

import functools
import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from switchsum.hostlib.description import LEAF_MODES, SOURCE_PORTS, JobDescription, SpinePath, take_turns
from switchsum.hostlib.flows.planner import Piece, plan_turns

MIN_PIECE_BYTES = 8192  # Cutting below one packet adds packets and shortens nothing.
LONG_PIECE_BYTES = 32 << 10  # Nothing waits for a shorter one, which is gone in a round trip or two.
SPRAYED_LANES = 2  # To each leaf. One keeps the paths busy while the other starts a connection.
PACKET_HEADER_BYTES = 128  # Charged to each piece, so that empty messages take turns too.
TCP_HEADER_BYTES = 52  # With IP's, and the timestamp option.
BLIND_PORTS = range(SOURCE_PORTS.stop, 0x8000)  # Between the controller's ports and the ephemeral ones.
SPARE_PORTS = 8
KNOWN_PLANS = 256  # A training job repeats a few batches, so each is planned once.


class Assignment(NamedTuple):
    """Bytes of the batch's `message`-th message, to be sent from any one of `ports`."""

    message: int
    offset: int
    length: int
    ports: tuple[int, ...]
    lane: tuple[str, str] | None = None  # Where it waits its turn: a leaf, and a spine or a sprayed lane.
    slowness: float = 1.0  # How many times as long a byte takes there as on the widest path.


def stripe_bytes(description: JobDescription) -> int:
    """The message that fills one packet on each path between two racks; 0 if the MTU is unknown."""
    leaf_chooses = description.multipath in LEAF_MODES
    paths = 0 if leaf_chooses else max((len(route.paths) for route in description.routes), default=0)
    return max(1, paths) * max(0, description.mtu - TCP_HEADER_BYTES - PACKET_HEADER_BYTES)


class _Spines:
    """The distinct paths to one leaf."""

    def __init__(self, leaf: str, listed: tuple[SpinePath, ...]) -> None:
        counts = Counter(listed)
        self.listed, self.weights = listed, tuple(counts.values())
        self.loads = [0.0] * len(counts)  # The bytes that each has carried, over its weight.
        # An assignment's ports, lane and slowness.
        self.ways = [
            (path.flow_ports, (leaf, path.spine), max(self.weights) / counts[path]) for path in counts
        ]


@functools.lru_cache(KNOWN_PLANS)
def _pieces(sizes: tuple[int, ...], turns: tuple[int, ...], first: int) -> tuple[Piece, ...]:
    return tuple(plan_turns(sizes, turns, first_turn=first, min_piece=MIN_PIECE_BYTES))


class PathChooser:
    """One rank's choices. It remembers what each spine has carried, to even out what goes uncut."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._random = random.Random(rank)
        self._spines: dict[str, _Spines] = {}  # By leaf.
        self._blind: dict[int, tuple[int, ...]] = {}

    def assign(self, description: JobDescription, batch: Sequence[tuple[int, int]]) -> list[Assignment]:
        """Place messages, given as (peer, bytes), in the order in which they should start."""
        order = list(range(len(batch)))
        # Sprayed messages to one leaf share all its paths, so long ones wait for each other too.
        queued = description.multipath == "spray" and any(size >= LONG_PIECE_BYTES for _, size in batch)
        if queued or description.multipath not in LEAF_MODES:
            self._random.shuffle(order)  # Or all senders would start on the same receiver.
        by_leaf: dict[str, list[int]] = {}
        for message in order:
            by_leaf.setdefault(description.ranks[batch[message][0]].leaf, []).append(message)

        assignments: list[Assignment] = []
        for leaf, messages in by_leaf.items():
            paths, sizes = self._paths(description, leaf), [batch[message][1] for message in messages]
            if paths:
                assignments += self._split(leaf, paths, messages, sizes)
            else:
                waits = queued and leaf != description.ranks[self._rank].leaf
                for turn, message in enumerate(messages):
                    peer, size = batch[message]
                    lane = (leaf, str(turn % SPRAYED_LANES)) if waits else None
                    ports = self._blind_ports(description, peer)
                    assignments.append(Assignment(message, 0, size, ports, lane))
        if len(batch) == 1:
            return assignments
        place = {message: index for index, message in enumerate(order)}
        return sorted(assignments, key=lambda assignment: place[assignment.message])

    def any_ports(self, description: JobDescription, peer: int) -> tuple[int, ...]:
        """Ports for a connection to `peer` that later messages can use as well."""
        paths = self._paths(description, description.ranks[peer].leaf)
        return paths[0].flow_ports if paths else self._blind_ports(description, peer)

    def _paths(self, description: JobDescription, leaf: str) -> tuple[SpinePath, ...]:
        """The paths to choose from; none where the choice is the switch's, or there is none to make."""
        if description.multipath in LEAF_MODES:
            return ()
        route = description.route(description.ranks[self._rank].leaf, leaf)
        return route.paths if route else ()

    def _split(
        self, leaf: str, paths: tuple[SpinePath, ...], messages: list[int], sizes: list[int]
    ) -> list[Assignment]:
        spines = self._spines.get(leaf)
        if not spines or spines.listed != paths:  # A spine that returns has nothing to catch up on.
            spines = self._spines[leaf] = _Spines(leaf, paths)
        weights, loads, assignments = spines.weights, spines.loads, []
        # Short messages cannot be cut finely, and one sent whole on a narrow path would hold up the rest.
        turns = take_turns(weights, min(len(paths), max(2 * len(weights), max(sizes) // MIN_PIECE_BYTES)))
        own = self._rank % len(turns)
        carried = [loads[spine] for spine in turns[own:] + turns[:own]]
        first = (own + carried.index(min(carried))) % len(turns)
        for flow, spine, offset, length in _pieces(tuple(sizes), turns, first):
            loads[spine] += (length + PACKET_HEADER_BYTES) / weights[spine]
            assignments.append(Assignment(messages[flow], offset, length, *spines.ways[spine]))
        return assignments

    def _blind_ports(self, description: JobDescription, peer: int) -> tuple[int, ...]:
        """As arbitrary as the kernel's choice, but repeatable, so that a hash seed fixes the collisions."""
        if peer not in self._blind:
            draw = random.Random(f"{description.tenant_id} {self._rank} {peer}")
            self._blind[peer] = tuple(draw.sample(BLIND_PORTS, SPARE_PORTS))
        return self._blind[peer]
