"""Numbers a rank's messages, and queues them on the connections of either clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Generic, NamedTuple

from switchsum.hostlib.flows import framing
from switchsum.hostlib.flows.chunks import Outbox
from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.dispatch import Dispatcher
from switchsum.hostlib.flows.lanes import Lanes
from switchsum.hostlib.flows.leaf_queue import C, Wiring
from switchsum.hostlib.flows.paths import Assignment, PathChooser

Batch = Sequence[tuple[int, framing.FlowMessage]]


class Posting(NamedTuple, Generic[C]):
    batch: Batch
    steered: set[int]  # The peers whose messages the dispatcher deals out.
    pieces: list[tuple[Assignment, C]]  # Of the other messages, which they count from 0.


class Poster(Generic[C]):
    def __init__(self, context: Context, wiring: Wiring[C]) -> None:
        self._context, self._connect, self._counters = context, wiring.connect, wiring.counters
        self.chooser, self.lanes = PathChooser(context.rank), Lanes[C]()
        self.dispatcher = Dispatcher(context, wiring)
        self._next_number = Counter[int]()

    def plan(self, batch: Batch, now: float) -> Posting[C]:
        """Choose paths, and dial. If that fails, no message has been numbered and the streams are whole."""
        description, steered = self._context.description, set[int]()
        if description.adaptive:
            steered = self.dispatcher.consult([peer for peer, _ in batch], now)
        others = [each for each in batch if each[0] not in steered] if steered else batch
        if not others:
            return Posting(batch, steered, [])
        placed = self.chooser.assign(description, [(peer, message.array.nbytes) for peer, message in others])
        pieces = [
            (each, self._connect(others[each.message][0], each.ports, each.slowness)) for each in placed
        ]
        return Posting(batch, steered, pieces)

    def queue(self, posting: Posting[C], now: float) -> Sequence[tuple[C | Outbox, int]]:
        """Returns what the caller waits on, each with how much of it must have been written."""
        batch, steered, pieces = posting
        counters, dealt, assigned = self._counters, [], []
        for peer, message in batch:
            number = self._next_number[peer]
            self._next_number[peer] = number + 1
            counters["bytes_sent"] += message.array.nbytes
            if peer in steered:
                dealt.append((peer, number, message))
            else:
                assigned.append((number, framing.pack_envelope(message), framing.bytes_of(message.array)))
        counters["messages_sent"] += len(batch)
        counters["pieces_sent"] += len(pieces)
        if len(assigned) > 1:  # A lone message has one piece a path.
            self.lanes.line_up(pieces, now)
        ends = {}
        for (place, offset, length, *_), connection in pieces:
            number, envelope, payload = assigned[place]
            header = connection.headers.pack(number, offset, length, 0, envelope)
            connection.enqueue(header, payload[offset : offset + length])
            ends[connection] = connection.queued_bytes
        return [*ends.items(), *self.dispatcher.post(dealt)] if dealt else [*ends.items()]
