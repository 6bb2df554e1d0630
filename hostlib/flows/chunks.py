"""A steered flow's messages, the chunks that are cut from them, and the paths that carry those."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from switchsum.hostlib.flows import lanes
from switchsum.hostlib.flows.framing import HeaderWriter
from switchsum.hostlib.protocol.feedback import Feedback

SEND_BUFFER_BYTES = 4 << 20  # A `send` returns once no more than this is left to send, as under Linux.
EARNED_PART = 0.75  # The most of a path's remaining work in one long chunk. The rest can still go elsewhere.
LONG_PART = 3.5  # In chunks. A path with less to carry keeps to the usual length.
SCRAP = 0.25  # Of a chunk. A shorter end of a message goes with the chunk before it.
PILE = 4  # Chunks under way on one path. A ring has two, and their acknowledgements may be late.


class ChunkCarrier(lanes.Carrier, Protocol):
    queued_bytes: int
    headers: HeaderWriter

    def enqueue(self, *buffers: bytes | memoryview) -> None: ...
    def drained(self) -> bool: ...
    def arrived_bytes(self) -> int: ...
    def feedback(self) -> Feedback: ...
    def detoured(self) -> bool: ...


@dataclass(eq=False, slots=True)
class Outbox:
    """What goes to one peer. A caller waits on it as it would on a connection."""

    peer: int
    queued_bytes: int = 0
    written_bytes: int = SEND_BUFFER_BYTES
    owed: int = 0  # Messages still to be cut, and chunks that have yet to arrive.
    serials: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    borrowed: list[QueuedMessage] = field(default_factory=list)  # Those that still read the caller's array.

    def detach(self) -> None:
        """Copy what has yet to be cut, since the caller is about to have its array back."""
        while self.borrowed:
            message = self.borrowed.pop()
            message.rest = memoryview(bytes(message.rest))


@dataclass(eq=False, slots=True)
class QueuedMessage:
    outbox: Outbox
    number: int
    envelope: bytes
    rest: memoryview
    offset: int = 0


@dataclass(eq=False, slots=True)
class FlowChunk:
    outbox: Outbox
    header: tuple[int, int, int, int, bytes]  # For a `HeaderWriter`.
    payload: bytes  # A copy, since it may be sent again after the call has returned.
    length: int  # With a header that gives its envelope's key.
    stretch: float  # How many times the usual length it is. Its time is judged by that.
    arrived: bool = False

    @property
    def usual_length(self) -> float:
        return self.length / self.stretch


class Transit(NamedTuple):
    chunk: FlowChunk
    connection: ChunkCarrier
    end: int  # In the connection's stream.
    sent_at: float


@dataclass(eq=False, slots=True)
class PathLane:
    """One path to one leaf."""

    ports: tuple[int, ...]
    slowness: float = 1.0  # As the controller has it. It only shortens chunks and packets.
    share: float = 0.0
    transits: list[Transit] = field(default_factory=list)
    connections: dict[ChunkCarrier, None] = field(default_factory=dict)  # Those that may have feedback.
    message: QueuedMessage | None = None  # It keeps to one, and so to one connection, for as long as it can.
    turn: float = 0.0  # When it took its last chunk, in the virtual time of fair queueing.
    length: int = 0  # Of that chunk.
    stretch: float = 1.0
    given_bytes: int = 0  # Of the present batch.
    ahead_bytes: int = 0  # What it has been given, and has yet to arrive.
    pace_s: float = 0.0  # What the last chunk to arrive took, at the usual length.
    arrived_at: float = -math.inf
    given_up_at: float = -math.inf  # What it was given until then has been sent again.

    @property
    def awaited(self) -> Transit | None:
        """The oldest that has not been given up."""
        for transit in self.transits:
            if transit.sent_at > self.given_up_at:
                return transit
        return None

    @property
    def behind(self) -> bool:
        """Whether its chunks pile up, or one of them had to be sent again."""
        transits = self.transits
        return len(transits) >= PILE or (bool(transits) and transits[0].sent_at <= self.given_up_at)

    @property
    def carried_bytes(self) -> int:
        return max(0, self.given_bytes - self.ahead_bytes)

    @property
    def next_turn(self) -> float:
        return self.turn + self.length / self.share


class LanePart(NamedTuple):
    """How much of what is left to cut a lane should take, for all lanes to finish together."""

    listed: float  # By the rates that the controller lists.
    earned: float  # By what each has carried of this batch, once this one has carried anything.

    @classmethod
    def of(cls, lane: PathLane, used: Sequence[PathLane], left_bytes: int) -> LanePart:
        undelivered = left_bytes + sum(each.ahead_bytes for each in used)
        listed = 1 / sum(lane.slowness / each.slowness for each in used)
        earned = lane.carried_bytes and lane.carried_bytes / sum(each.carried_bytes for each in used)
        return cls(*(undelivered * share - lane.ahead_bytes for share in (listed, earned or listed)))


def cut_length(part: LanePart, rest: int, usual: float, least: float, longest: float) -> int:
    """An even piece of a lane's part, or one of up to `longest`. `rest` is what the message has left."""
    whole = min(rest, max(part.earned, least / 2))
    length = whole / max(1, int(whole / usual + SCRAP))
    if min(part) > LONG_PART * usual:
        length = max(length, min(EARNED_PART * min(part), longest))
    return rest if rest - length < SCRAP * usual else math.ceil(length)
