"""Numbers a rank's messages, and queues them on the connections of either clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Generic, NamedTuple

from switchsum.hostlib.flows import framing
from switchsum.hostlib.flows.chunks import Outbox
from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.dispatch import C, Dispatcher, Wiring
from switchsum.hostlib.flows.lanes import Lanes
from switchsum.hostlib.flows.paths import Assignment, PathChooser

Batch = Sequence[tuple[int, framing.FlowMessage]]


class Posting(NamedTuple, Generic[C]):
    batch: Batch
    steered: set[int]  # The peers whose messages the dispatcher deals out.
    pieces: list[tuple[Assignment, C]]  # Of the other messages.


class Poster(Generic[C]):
    def __init__(self, context: Context, wiring: Wiring[C]) -> None:
        self._context, self._connect, self._counters = context, wiring.connect, wiring.counters
        self.chooser, self.lanes = PathChooser(context.rank), Lanes[C]()
        self.dispatcher = Dispatcher(context, wiring)
        self._next_number = Counter[int]()

    def plan(self, batch: Batch, now: float) -> Posting[C]:
        """Choose paths, and dial. If that fails, no message has been numbered and the streams are whole."""
        description = self._context.description
        steered = self.dispatcher.consult([peer for peer, _ in batch], now) if description.adaptive else set()
        places = [place for place, (peer, _) in enumerate(batch) if peer not in steered]
        pieces = []
        for piece in self.chooser.assign(
            description, [(batch[n][0], batch[n][1].array.nbytes) for n in places]
        ):
            place = places[piece.message]
            pieces.append(
                (piece._replace(message=place), self._connect(batch[place][0], piece.ports, piece.slowness))
            )
        return Posting(batch, steered, pieces)

    def queue(self, posting: Posting[C], now: float) -> Sequence[tuple[C | Outbox, int]]:
        """Returns what the caller waits on, each with how much of it must have been written."""
        batch, steered, pieces = posting
        self.lanes.line_up(pieces, now)
        numbered = []
        for peer, message in batch:
            numbered.append((peer, self._next_number[peer], message))
            self._next_number[peer] += 1
            self._counters["bytes_sent"] += message.array.nbytes
        for piece, connection in pieces:
            _, number, message = numbered[piece.message]
            connection.enqueue(*framing.pack_piece(number, message, piece.offset, piece.length))
        self._counters.update(messages_sent=len(batch), pieces_sent=len(pieces))
        ends = {connection: connection.queued_bytes for _, connection in pieces}
        return [*ends.items(), *self.dispatcher.post([each for each in numbered if each[0] in steered])]
