"""Deals one rank's messages out to paths a chunk at a time, where hosts steer. It has no socket or clock.

Bytes that TCP has been given cannot be taken back. So a path gets a chunk only when it has sent the one
before, and a chunk that is overdue is sent again on another path. The receiver keeps the first copy.
"""

from __future__ import annotations

import itertools
import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from switchsum.hostlib.description import JobDescription, SpinePath
from switchsum.hostlib.flows import framing, lanes
from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.paths import MIN_PIECE_BYTES
from switchsum.hostlib.protocol.feedback import Feedback
from switchsum.hostlib.protocol.path_rules import SLOWER, PathRule
from switchsum.hostlib.user_rules import load_path_rule

SEND_BUFFER_BYTES = 4 << 20  # A `send` returns once no more than this is left to send, as under Linux.
LEAST_SHARE = 1e-6
CHUNKS_A_PATH = 16  # Of what is left, so chunks shrink toward the end, and the paths finish together.
DEAF_LOOK_S = lanes.LONGEST_WAIT_S / 8
OVERDUE, OVERDUE_ALONE = 4, 16  # Times what a chunk takes, if others have arrived since it left, and if not.


class ChunkCarrier(lanes.Carrier, Protocol):
    queued_bytes: int

    def enqueue(self, *buffers: bytes | memoryview) -> None: ...
    def drained(self) -> bool: ...
    def arrived_bytes(self) -> int: ...
    def feedback(self) -> Feedback: ...
    def detoured(self) -> bool: ...


C = TypeVar("C", bound=ChunkCarrier)


@dataclass(frozen=True)
class Wiring(Generic[C]):
    """What a transport lends."""

    connect: Callable[[int, tuple[int, ...], float], C]  # As in `Assignment`: a peer, ports and a slowness.
    wake: Callable[[], None]  # The callers that wait.
    counters: Counter[str]
    least_wait_s: float = 0.0  # Before which no chunk is overdue.
    least_chunk_bytes: int = 0  # Shorter ones are not worth their CPU, unless the batch is short.


@dataclass(eq=False)
class Outbox:
    """What goes to one peer. A caller waits on it as it would on a connection."""

    peer: int
    queued_bytes: int = 0
    written_bytes: int = SEND_BUFFER_BYTES
    owed: int = 0  # Messages still to be cut, and chunks that have yet to arrive.
    serials: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    borrowed: list[_Message] = field(default_factory=list)  # Those that still read the caller's array.

    def detach(self) -> None:
        """Copy what has yet to be cut, since the caller is about to have its array back."""
        while self.borrowed:
            message = self.borrowed.pop()
            message.rest = memoryview(bytes(message.rest))


@dataclass(eq=False)
class _Message:
    outbox: Outbox
    number: int
    envelope: bytes
    rest: memoryview
    offset: int = 0


@dataclass(eq=False)
class _Chunk:
    outbox: Outbox
    header: bytes
    payload: bytes  # A copy, since it may be sent again after the call has returned.
    length: int  # Of both.
    arrived: bool = False


class _Transit(NamedTuple):
    chunk: _Chunk
    connection: ChunkCarrier
    end: int  # In the connection's stream.
    sent_at: float


@dataclass(eq=False)
class _PathLane:
    """One path to one leaf."""

    ports: tuple[int, ...]
    slowness: float = 1.0  # As the controller has it. It only shortens chunks and packets.
    share: float = 0.0
    transits: list[_Transit] = field(default_factory=list)
    connections: dict[ChunkCarrier, None] = field(default_factory=dict)  # Those that may have feedback.
    message: _Message | None = None  # It keeps to one, and so to one connection, for as long as it can.
    turn: float = 0.0  # When it took its last chunk, in the virtual time of fair queueing.
    length: int = 0  # Of that chunk.
    pace_s: float = 0.0  # What the last one to arrive took.
    arrived_at: float = -math.inf
    given_up_at: float = -math.inf  # What it was given until then has been sent again.

    @property
    def awaited(self) -> _Transit | None:
        """The oldest that has not been given up."""
        for transit in self.transits:
            if transit.sent_at > self.given_up_at:
                return transit
        return None

    @property
    def next_turn(self) -> float:
        return self.turn + self.length / self.share


class Dispatcher(Generic[C]):
    def __init__(self, context: Context, wiring: Wiring[C]) -> None:
        self._context, self._wiring, self._random = context, wiring, random.Random(context.rank)
        self._new_rule: Callable[[int], PathRule] | None = None
        self._queues: dict[str, _LeafQueue[C]] = {}
        self._outboxes: dict[int, Outbox] = {}
        self._leaf = [rank.leaf for rank in context.description.ranks].__getitem__

    def consult(self, peers: Sequence[int], now: float) -> set[int]:
        """Ask the rules for the shares of a batch to `peers`. Returns those to which there is a route."""
        description, routed = self._context.description, set()
        for leaf in dict.fromkeys(map(self._leaf, peers)):
            route = description.route(self._leaf(self._context.rank), leaf)
            if weights := route and Counter(route.paths):
                self._new_rule = self._new_rule or load_path_rule(description.multipath)
                queue = self._queues[leaf] = self._queues.get(leaf) or _LeafQueue(self._wiring)
                if weights != queue.weights:
                    queue.follow(weights, self._new_rule(len(weights)), self._context.rank)
                queue.consult(description, now)
                routed.add(leaf)
        return {peer for peer in peers if self._leaf(peer) in routed}

    def post(self, batch: list[tuple[int, int, framing.FlowMessage]]) -> list[tuple[Outbox, int]]:
        """Take these messages, each with its peer and its number. Their arrays are read until `detach`."""
        receipts = {}
        # Unshuffled, all senders would start on the same receiver.
        for peer, number, message in self._random.sample(batch, len(batch)):
            outbox = self._outboxes.setdefault(peer, Outbox(peer))
            payload = framing.bytes_of(message.array)
            outbox.borrowed.append(_Message(outbox, number, framing.pack_envelope(message), payload))
            self._queues[self._leaf(peer)].add(outbox.borrowed[-1])
            receipts[outbox] = outbox.queued_bytes = outbox.queued_bytes + len(payload)
        return list(receipts.items())

    def deal(self, now: float, peers: Iterable[int], rested_s: float = 0.0) -> tuple[list[C], float]:
        """Queue what the paths toward these peers have room for. Call it when a connection has moved.

        With `rested_s` it is a routine look, which passes over a leaf that was looked at so lately.
        Returns the connections that were given something, and when to call again at the latest.
        """
        given: dict[C, None] = {}
        queues = map(self._queues.get, dict.fromkeys(map(self._leaf, peers)))
        dues = [queue.deal(now, given) for queue in queues if queue and queue.worth_a_look(now, rested_s)]
        # In the order of the leaves, all senders would start on the same rack.
        order = self._random.sample(list(given), len(given)) if len(dues) > 1 else list(given)
        return order, min(dues, default=math.inf)

    def owed(self) -> set[int]:
        """The peers that may yet be sent something."""
        return {peer for peer, outbox in self._outboxes.items() if outbox.owed}

    def forget(self, peer: int) -> None:
        if outbox := self._outboxes.pop(peer, None):
            self._queues[self._leaf(peer)].forget(outbox)


class _LeafQueue(Generic[C]):
    """A flow has one sender, so unlike a sum it needs no agreement with other ranks."""

    def __init__(self, wiring: Wiring[C]) -> None:
        self._wiring = wiring
        self.weights = Counter[SpinePath]()
        self._lanes: dict[SpinePath, _PathLane] = {}
        self._messages: dict[_Message, None] = {}
        self._again: list[_Chunk] = []  # Overdue, and waiting for another lane.
        self._left_bytes, self._turn = 0, 0.0
        self._dealt_at, self._all_full = -math.inf, False

    def follow(self, weights: Counter[SpinePath], rule: PathRule, first: int) -> None:
        self.weights, self._rule, paths = weights, rule, list(weights)
        self._lanes = {path: lane for path, lane in self._lanes.items() if lane.transits}
        for lane in self._lanes.values():
            lane.share = 0.0
        first %= len(paths)  # Or all ranks would start on one spine.
        for path in paths[first:] + paths[:first]:
            lane = self._lanes.setdefault(path, _PathLane(path.flow_ports))
            lane.slowness = max(weights.values()) / weights[path]

    def consult(self, description: JobDescription, now: float) -> None:
        listed = [self._lanes[path] for path in self.weights]
        feedback = [Feedback(now) for _ in listed]
        for lane, news in zip(listed, feedback, strict=True):
            for connection in lane.connections:
                news.add(connection.feedback())
            # Asking is what ends a detour. One that was left on would fail the path's next trial.
            detoured = [connection for connection in lane.connections if connection.detoured()]
            lane.connections = dict.fromkeys((*(each.connection for each in lane.transits), *detoured))
        for lane, share in zip(listed, self._rule.update(feedback), strict=True):
            lane.share = share and max(share, LEAST_SHARE)
        self._round_trip_s, self._consulted_at = description.round_trip_s, now
        self._byte_s = description.packet_s(description.slowest_mbit) / description.packet_bytes
        # Two chunks fill a path: what its cables hold, and a packet on each of four links.
        cables_bytes = description.delay_s * description.slowest_mbit * 1e6 / 8
        busy_bytes = int(cables_bytes / 2) + 2 * description.packet_bytes
        self._busy_bytes = max(busy_bytes, self._wiring.least_chunk_bytes)

    def add(self, message: _Message) -> None:
        self._messages[message] = None
        self._left_bytes += len(message.rest)
        message.outbox.owed += 1
        # A short batch is cut so that every path can take as much of it.
        each_bytes = self._left_bytes // len(self.weights)
        self._least_bytes = max(MIN_PIECE_BYTES, each_bytes // max(1, round(each_bytes / self._busy_bytes)))

    def forget(self, outbox: Outbox) -> None:
        self._messages = {each: None for each in self._messages if each.outbox is not outbox}
        self._left_bytes = sum(len(each.rest) for each in self._messages)
        self._again = [chunk for chunk in self._again if chunk.outbox is not outbox]
        for lane in self._lanes.values():
            lane.transits = [each for each in lane.transits if each.chunk.outbox is not outbox]
            lane.connections = {transit.connection: None for transit in lane.transits}

    def worth_a_look(self, now: float, rested_s: float) -> bool:
        """While every path is full, the first to have room says so itself."""
        return now >= self._dealt_at + (DEAF_LOOK_S if rested_s and self._all_full else rested_s)

    def deal(self, now: float, given: dict[C, None]) -> float:
        self._dealt_at = now
        for lane in self._lanes.values():
            if lane.transits:
                self._settle(lane, now)
        used = [lane for lane in self._lanes.values() if lane.share]
        open_lanes = len(used)
        due_at, late = self._oldest()
        if late and due_at <= now:
            self._again += [each.chunk for each in late.transits if each.sent_at > late.given_up_at]
            late.given_up_at = late.transits[-1].sent_at
        while used and (self._messages or self._again):  # Fair queueing, by the shares.
            lane = min(used, key=lambda lane: lane.next_turn)
            # A peer that does not read must not hold up what is meant for the others.
            deaf = {each.chunk.outbox for each in lane.transits if now - each.sent_at > lanes.LONGEST_WAIT_S}
            ahead = [each for each in lane.transits if each.chunk.outbox not in deaf]
            if ahead and ahead[0].sent_at <= lane.given_up_at:
                used.remove(lane)
            elif self._full(lane, ahead):
                open_lanes -= 1
                used = [each for each in used if each is not lane and self._rule.work_conserving]
            elif not self._straggles(lane) and (chunk := self._take_again(deaf) or self._cut(lane, deaf)):
                given[self._send(lane, chunk, now)] = None
            else:
                used.remove(lane)
        self._all_full, waiting = not open_lanes, self._messages or self._again
        return min(self._oldest()[0], now + DEAF_LOOK_S if waiting else math.inf)

    def _settle(self, lane: _PathLane, now: float) -> None:
        arrived: dict[ChunkCarrier, int] = {}
        transits, lane.transits = lane.transits, []
        for transit in transits:
            chunk, connection, end, sent_at = transit
            if connection not in arrived:
                arrived[connection] = connection.arrived_bytes()
            if arrived[connection] < end:
                lane.transits.append(transit)
                continue
            lane.pace_s, lane.arrived_at = now - sent_at, now
            chunk.outbox.owed -= not chunk.arrived
            chunk.arrived = True

    def _oldest(self) -> tuple[float, _PathLane | None]:
        """When the oldest chunk will be overdue, and its lane. None is while no path is idle to take it."""
        oldest, sent_at = None, math.inf
        if any(lane.share and not lane.transits for lane in self._lanes.values()):
            for lane in self._lanes.values():
                if (first := lane.awaited) and first.sent_at < sent_at:
                    oldest, sent_at = lane, first.sent_at
        if not oldest:
            return math.inf, None
        others = [lane for lane in self._lanes.values() if lane.share and lane is not oldest]
        if paces := [lane.pace_s for lane in others if lane.arrived_at > sent_at]:
            typical_s = statistics.median_high(paces)
            slow = oldest.arrived_at > self._consulted_at and oldest.pace_s > SLOWER * typical_s
            wait_s = typical_s if slow else OVERDUE * typical_s
        else:
            wait_s = OVERDUE_ALONE * max(self._round_trip_s, *(lane.pace_s for lane in others))
        return sent_at + max(self._wiring.least_wait_s, wait_s), oldest

    def _full(self, lane: _PathLane, ahead: list[_Transit]) -> bool:
        """A second chunk keeps a clear path busy. It would only lengthen a queue, or add a flow to one."""
        clear = 0 < lane.pace_s < self._round_trip_s + 2 * lane.length * self._byte_s
        held = ahead[:-1] if clear and lane.message in self._messages else ahead
        held_bytes = lane.slowness * sum(transit.chunk.length for transit in held)
        return held_bytes >= min(self._least_bytes, self._busy_bytes) and not ahead[-1].connection.drained()

    def _straggles(self, lane: _PathLane) -> bool:
        """Whether the others would be done with all that is left before this lane with one more chunk."""
        moving = [
            each
            for each in self._lanes.values()
            if each.arrived_at > self._consulted_at and (each is lane or each.awaited)
        ]
        if not self._rule.work_conserving or lane not in moving or len(moving) == 1:
            return False
        moving.remove(lane)
        rate = sum(transit.chunk.length / each.pace_s for each in moving for transit in each.transits)
        return lane.pace_s > statistics.median_high(each.pace_s for each in moving) + self._left_bytes / rate

    def _take_again(self, deaf: Collection[Outbox]) -> _Chunk | None:
        self._again = [chunk for chunk in self._again if not chunk.arrived]
        if chunk := next((chunk for chunk in self._again if chunk.outbox not in deaf), None):
            self._again.remove(chunk)
            self._wiring.counters["pieces_sent"] += 1
        return chunk

    def _cut(self, lane: _PathLane, deaf: Collection[Outbox]) -> _Chunk | None:
        """From the lane's own message; or else from the next one; or else from the longest of the others'."""
        message = lane.message
        if message not in self._messages or message.outbox in deaf:
            message = next((m for m in self._messages if not m.offset and m.outbox not in deaf), None) or max(
                (m for m in self._messages if m.outbox not in deaf), key=lambda m: len(m.rest), default=None
            )
        if not message:
            return None
        length = max(self._least_bytes, self._left_bytes // (CHUNKS_A_PATH * len(self.weights)))
        length = int(length / lane.slowness)
        if length + self._least_bytes / lane.slowness > len(message.rest):
            length = len(message.rest)
        outbox, envelope = message.outbox, message.envelope
        header = framing.PIECE.pack(
            message.number, message.offset, length, next(outbox.serials), len(envelope)
        )
        payload = bytes(message.rest[:length])
        chunk = _Chunk(outbox, header + envelope, payload, len(header) + len(envelope) + length)
        message.rest, message.offset = message.rest[length:], message.offset + length
        lane.message = message if message.rest else self._messages.pop(message)
        self._left_bytes -= length
        if outbox.written_bytes < outbox.queued_bytes:
            self._wiring.wake()
        outbox.written_bytes += length
        outbox.owed += bool(message.rest)
        self._wiring.counters["pieces_sent"] += 1
        return chunk

    def _send(self, lane: _PathLane, chunk: _Chunk, now: float) -> C:
        connection = self._wiring.connect(chunk.outbox.peer, lane.ports, lane.slowness)
        connection.enqueue(chunk.header, chunk.payload)
        lane.transits.append(_Transit(chunk, connection, connection.queued_bytes, now))
        lane.connections[connection] = None
        self._turn = max(self._turn, lane.next_turn)
        lane.turn, lane.length = self._turn, chunk.length
        return connection
