"""Deals the messages for one leaf out to its paths, a chunk at a time. It has no socket or clock.

Bytes that TCP has been given cannot be taken back. So a path gets a chunk only when it has sent the one
before, and a chunk that is overdue is sent again on another path. The receiver keeps the first copy.
"""

from __future__ import annotations

import math
import operator
import statistics
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from switchsum.hostlib.description import JobDescription, SpinePath
from switchsum.hostlib.flows import framing, lanes
from switchsum.hostlib.flows.chunks import (
    LONG_PART,
    SCRAP,
    ChunkCarrier,
    FlowChunk,
    LanePart,
    Outbox,
    PathLane,
    QueuedMessage,
    Transit,
    cut_length,
)
from switchsum.hostlib.flows.paths import MIN_PIECE_BYTES
from switchsum.hostlib.protocol.feedback import Feedback
from switchsum.hostlib.protocol.path_rules import SLOWER, PathRule

LEAST_SHARE = 1e-6
CHUNKS_A_PATH = 16  # Of what is left, so chunks shrink toward the end.
LONG_CHUNK = 4  # Times the driver's least chunk, for a path that keeps up.
LOOKS_A_CHUNK = 4  # Routine ones, in the time that a chunk takes.
DEAF_LOOK_S = lanes.LONGEST_WAIT_S / 8
OVERDUE, OVERDUE_ALONE = 4, 16  # Times what a chunk takes, if others have arrived since it left, and if not.
TRANSITS = operator.attrgetter("transits")

C = TypeVar("C", bound=ChunkCarrier)


@dataclass(frozen=True)
class Wiring(Generic[C]):
    """What a transport lends."""

    connect: Callable[[int, tuple[int, ...], float], C]  # As in `Assignment`: a peer, ports and a slowness.
    wake: Callable[[], None]  # The callers that wait.
    counters: Counter[str]
    least_wait_s: float = 0.0  # Before which no chunk is overdue.
    least_chunk_bytes: int = 0  # Shorter ones are not worth their CPU, unless the batch is short.


class LeafQueue(Generic[C]):
    """A flow has one sender, so unlike a sum it needs no agreement with other ranks."""

    def __init__(self, wiring: Wiring[C]) -> None:
        self._wiring = wiring
        self.weights = Counter[SpinePath]()
        self.description: JobDescription | None = None
        self.expectant = False
        self._lanes: dict[SpinePath, PathLane] = {}
        self._messages: dict[QueuedMessage, None] = {}
        self._again: list[FlowChunk] = []  # Overdue, and waiting for another lane.
        self._left_bytes, self._turn = 0, 0.0
        self._dealt_at, self._all_full = -math.inf, False

    def follow(self, weights: Counter[SpinePath], rule: PathRule, first: int) -> None:
        self.weights, self._rule, paths = weights, rule, list(weights)
        self._lanes = {path: lane for path, lane in self._lanes.items() if lane.transits}
        for lane in self._lanes.values():
            lane.share = 0.0
        first %= len(paths)  # Or all ranks would start on one spine.
        for path in paths[first:] + paths[:first]:
            lane = self._lanes.setdefault(path, PathLane(path.flow_ports))
            lane.slowness = max(weights.values()) / weights[path]
        self._listed = [self._lanes[path] for path in paths]

    def consult(self, now: float) -> None:
        feedback = []
        for lane in self._listed:
            news, asked, lane.connections = Feedback(now), lane.connections, {}
            for transit in lane.transits:
                lane.connections[transit.connection] = None
            for connection in asked:
                news.add(connection.feedback())
                # Asking is what ends a detour. One that was left on would fail the path's next trial.
                if connection.detoured():
                    lane.connections[connection] = None
            feedback.append(news)
        for lane, share in zip(self._listed, self._rule.update(feedback), strict=True):
            lane.share = share and max(share, LEAST_SHARE)
        self._consulted_at = now

    def scale_to(self, description: JobDescription) -> None:
        self.description, self._round_trip_s = description, description.round_trip_s
        self._byte_s = description.slowest_packet_s / description.packet_bytes
        # Two chunks fill a path: what its cables hold, and a packet on each of four links.
        cables_bytes = description.delay_s * description.slowest_mbit * 1e6 / 8
        busy_bytes = int(cables_bytes / 2) + 2 * description.packet_bytes
        self._busy_bytes = max(busy_bytes, self._wiring.least_chunk_bytes)

    def add(self, message: QueuedMessage) -> None:
        for lane in () if self._messages else self._lanes.values():
            lane.given_bytes = 0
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
            lane.ahead_bytes = min(lane.ahead_bytes, sum(each.chunk.length for each in lane.transits))
        self._expect()

    @property
    def has_more(self) -> bool:
        return bool(self._messages or self._again)

    def _expect(self) -> None:
        self.expectant = not self._all_full and any(map(TRANSITS, self._lanes.values()))

    def worth_a_look(self, now: float, rested_s: float) -> bool:
        """While every path is full, the first to have room says so itself."""
        if rested_s:
            paced_s = min(lane.pace_s for lane in self._lanes.values()) / LOOKS_A_CHUNK
            rested_s = DEAF_LOOK_S if self._all_full else min(DEAF_LOOK_S, max(rested_s, paced_s))
        return now >= self._dealt_at + rested_s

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
        if message := self._spreadable(used):
            for done, lane in enumerate(used):
                length = len(message.rest) // (len(used) - done)
                given[self._send(lane, self._chunk(lane, message, length, 1.0), now)] = None
        while used and self.has_more:  # Fair queueing, by the shares.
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
        self._dial_ahead()
        self._all_full = not open_lanes
        self._expect()
        return min(self._oldest()[0], now + DEAF_LOOK_S if self.has_more else math.inf)

    def _spreadable(self, used: list[PathLane]) -> QueuedMessage | None:
        """A lone message of one chunk a path, while the paths are alike. It goes at once, in equal pieces.

        Late acknowledgements would make such paths look uneven, and the longest piece sets a message's time.
        """
        if len(self._messages) != 1 or self._again or not used:
            return None
        for lane in used:
            if lane.behind or lane.share != used[0].share or lane.slowness != used[0].slowness:
                return None
        (message,) = self._messages
        each_bytes = len(message.rest) // len(used)
        fits = each_bytes >= MIN_PIECE_BYTES and round(each_bytes / self._busy_bytes) <= 1
        return message if fits and not message.offset else None

    def _dial_ahead(self) -> None:
        """A handshake that began only when its lane had room again would leave the path idle."""
        for lane in self._lanes.values() if self._messages else ():
            if lane.share and not lane.message and (following := self._next_message(lane, ())):
                lane.message = following
                self._wiring.connect(following.outbox.peer, lane.ports, lane.slowness)

    def _settle(self, lane: PathLane, now: float) -> None:
        arrived: dict[ChunkCarrier, int] = {}
        transits, lane.transits, lane.ahead_bytes = lane.transits, [], 0
        for transit in transits:
            chunk, connection, end, sent_at = transit
            if connection not in arrived:
                arrived[connection] = connection.arrived_bytes()
            if arrived[connection] < end:
                lane.transits.append(transit)
                lane.ahead_bytes += min(chunk.length, end - arrived[connection])
                continue
            lane.pace_s, lane.arrived_at = (now - sent_at) / chunk.stretch, now
            chunk.outbox.owed -= not chunk.arrived
            chunk.arrived = True

    def _oldest(self) -> tuple[float, PathLane | None]:
        """When the oldest chunk will be overdue, and its lane. None is while no path is idle to take it."""
        oldest, sent_at, stretch = None, math.inf, 1.0
        if any(lane.share and not lane.transits for lane in self._lanes.values()):
            for lane in self._lanes.values():
                if (first := lane.awaited) and first.sent_at < sent_at:
                    oldest, sent_at, stretch = lane, first.sent_at, first.chunk.stretch
        if not oldest:
            return math.inf, None
        others = [lane for lane in self._lanes.values() if lane.share and lane is not oldest]
        if paces := [lane.pace_s for lane in others if lane.arrived_at > sent_at]:
            typical_s = statistics.median_high(paces)
            slow = oldest.arrived_at > self._consulted_at and oldest.pace_s > SLOWER * typical_s
            # While there is other work for the idle path, a copy of what is only slow would gain nothing.
            wait_s = typical_s if slow and not self._messages else OVERDUE * typical_s
        else:
            wait_s = OVERDUE_ALONE * max(self._round_trip_s, *(lane.pace_s for lane in others))
        return sent_at + max(self._wiring.least_wait_s, stretch * wait_s), oldest

    def _full(self, lane: PathLane, ahead: list[Transit]) -> bool:
        """A second chunk keeps a clear path busy. It would only lengthen a queue, or add a flow to one."""
        clear = 0 < lane.pace_s < self._round_trip_s + 2 * lane.length / lane.stretch * self._byte_s
        held = ahead[:-1] if clear and lane.message in self._messages else ahead
        held_bytes = lane.slowness * sum(max(each.chunk.length, each.chunk.usual_length) for each in held)
        return held_bytes >= min(self._least_bytes, self._busy_bytes) and not ahead[-1].connection.drained()

    def _straggles(self, lane: PathLane) -> bool:
        """Whether the others would be done with all that is left before this lane with one more chunk."""
        moving = [
            each
            for each in self._lanes.values()
            if each.arrived_at > self._consulted_at and (each is lane or each.awaited)
        ]
        if not self._rule.work_conserving or lane not in moving or len(moving) == 1:
            return False
        moving.remove(lane)
        rate = sum(transit.chunk.usual_length / each.pace_s for each in moving for transit in each.transits)
        left_bytes = self._left_bytes + sum(chunk.length for chunk in self._again)
        return lane.pace_s > statistics.median_high(each.pace_s for each in moving) + left_bytes / rate

    def _take_again(self, deaf: Collection[Outbox]) -> FlowChunk | None:
        self._again = [chunk for chunk in self._again if not chunk.arrived]
        if chunk := next((chunk for chunk in self._again if chunk.outbox not in deaf), None):
            self._again.remove(chunk)
            self._wiring.counters["pieces_sent"] += 1
        return chunk

    def _next_message(self, lane: PathLane, deaf: Collection[Outbox]) -> QueuedMessage | None:
        """The lane's own; or else the next one; or else the longest of the others'."""
        if lane.message in self._messages and lane.message.outbox not in deaf:
            return lane.message
        heard = [each for each in self._messages if each.outbox not in deaf]
        taken = [each.message for each in self._lanes.values()]
        fresh = next((each for each in heard if not each.offset and each not in taken), None)
        return fresh or max(heard, key=lambda each: len(each.rest), default=None)

    def _measure(self, lane: PathLane, rest: int) -> tuple[int, float] | None:
        """The length and the stretch of the lane's next chunk. It gets none while it holds all its part."""
        used = [each for each in self._lanes.values() if each.share]
        part, least = LanePart.of(lane, used, self._left_bytes), self._least_bytes / lane.slowness
        usual = max(least, self._left_bytes / (CHUNKS_A_PATH * len(used) * lane.slowness))
        longest = LONG_CHUNK * self._wiring.least_chunk_bytes * self._rule.work_conserving
        if self._rule.work_conserving and lane.ahead_bytes and part.earned < SCRAP * least:
            return None
        if longest and not lane.given_bytes and min(part.listed, rest) > LONG_PART * usual:
            # Equal first chunks would all end at once, on all ranks, and the paths would wait for a core.
            stretch = 2 * (used.index(lane) + 1) / (len(used) + 1)
            return int(stretch * usual), stretch
        length = cut_length(part, rest, usual, least, longest if lane.carried_bytes else 0)
        return length, max(1.0, length / usual)

    def _cut(self, lane: PathLane, deaf: Collection[Outbox]) -> FlowChunk | None:
        message = self._next_message(lane, deaf)
        if not message or not (measured := self._measure(lane, len(message.rest))):
            return None
        return self._chunk(lane, message, *measured)

    def _chunk(self, lane: PathLane, message: QueuedMessage, length: int, stretch: float) -> FlowChunk:
        """An empty array is one chunk of no length."""
        outbox = message.outbox
        header = (message.number, message.offset, length, next(outbox.serials), message.envelope)
        chunk = FlowChunk(outbox, header, bytes(message.rest[:length]), framing.PIECE.size + length, stretch)
        message.rest, message.offset = message.rest[length:], message.offset + length
        lane.message = message if message.rest else self._messages.pop(message)
        self._left_bytes -= length
        if outbox.written_bytes < outbox.queued_bytes:
            self._wiring.wake()
        outbox.written_bytes += length
        outbox.owed += bool(message.rest)
        self._wiring.counters["pieces_sent"] += 1
        return chunk

    def _send(self, lane: PathLane, chunk: FlowChunk, now: float) -> C:
        connection = self._wiring.connect(chunk.outbox.peer, lane.ports, lane.slowness)
        connection.enqueue(connection.headers.pack(*chunk.header), chunk.payload)
        lane.transits.append(Transit(chunk, connection, connection.queued_bytes, now))
        lane.connections[connection] = None
        lane.ahead_bytes += chunk.length
        lane.given_bytes += chunk.length
        self._turn = max(self._turn, lane.next_turn)
        lane.turn, lane.length, lane.stretch = self._turn, chunk.length, chunk.stretch
        return connection
