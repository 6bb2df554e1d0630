"""What carries a rank's flows on the virtual clock, in place of the kernel's TCP."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from switchsum.hostlib.description import SPRAY_TOS
from switchsum.hostlib.errors import ClosedError, SwitchsumError
from switchsum.hostlib.flows import framing
from switchsum.hostlib.flows.chunks import SEND_BUFFER_BYTES, Outbox
from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.lanes import LONGEST_WAIT_S
from switchsum.hostlib.flows.leaf_queue import Wiring
from switchsum.hostlib.flows.mailbox import Mailbox
from switchsum.hostlib.flows.posting import Batch, Poster
from switchsum.hostlib.protocol.feedback import Feedback
from switchsum.hostlib.sockets.detours import FLOW_PATIENCE
from switchsum.simulator.clock import Signal, Timer, VirtualClock
from switchsum.simulator.hosts import VirtualHost
from switchsum.simulator.network import StreamConnection


@dataclass
class FlowRun:
    """What the ranks of one run share. A message may reach a rank before its welcome does."""

    changed: list[Signal]
    mailboxes: list[Mailbox]
    counters: list[Counter[str]]
    on_traffic: Callable[[], None]
    left: dict[int, str] = field(default_factory=dict)
    awaiting: dict[int, Counter[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, clock: VirtualClock, size: int, on_traffic: Callable[[], None]) -> FlowRun:
        ranks = range(size)
        return cls(
            [Signal(clock) for _ in ranks], [Mailbox() for _ in ranks], [Counter() for _ in ranks], on_traffic
        )


class _Sender:
    connection: StreamConnection

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.queued_bytes = self.delivered_bytes = 0
        self.held: list[bytes] = []  # Pieces that wait for their lane.
        self.headers = framing.HeaderWriter()
        self.envelopes: dict[int, bytes] = {}  # As the receiver knows them.

    @property
    def carrying(self) -> bool:
        return self.queued_bytes > self.delivered_bytes

    @property
    def written_bytes(self) -> int:
        return self.delivered_bytes + SEND_BUFFER_BYTES

    def enqueue(self, *buffers: bytes | memoryview) -> None:
        self.held.append(b"".join(buffers))
        self.queued_bytes += len(self.held[-1])

    def drained(self) -> bool:
        return not self.carrying

    def arrived_bytes(self) -> int:
        return self.delivered_bytes

    def feedback(self) -> Feedback:
        return self.connection.feedback()

    def detoured(self) -> bool:
        return self.connection.detoured()

    def detach(self) -> None:
        """What was queued is a copy already."""


class VirtualTransport:
    """It offers what `hostlib.flows.transport` does, with the same choice of paths and the same mailbox."""

    def __init__(
        self, context: Context, clock: VirtualClock, hosts: Mapping[str, VirtualHost], run: FlowRun
    ) -> None:
        self._context, self._clock, self._hosts, self._run = context, clock, hosts, run
        rank = self._rank = context.rank
        self.changed, self.mailbox, self.counters = run.changed[rank], run.mailboxes[rank], run.counters[rank]
        self.lost = run.left
        self.failure: SwitchsumError | None = None
        self.awaited = run.awaiting[rank] = Counter[int]()
        self._poster = Poster(context, Wiring(self._sender, self.changed.notify_all, self.counters))
        self._lanes, self._dispatcher = self._poster.lanes, self._poster.dispatcher
        self._alarm: Timer | None = None
        self._alarm_at = math.inf
        self._serials: dict[int, framing.Serials] = defaultdict(framing.Serials)  # By receiver.
        self._leaving = False
        self._senders: dict[tuple[int, int], _Sender] = {}

    def now(self) -> float:
        return self._clock.now()

    def post(self, batch: Batch) -> Sequence[tuple[_Sender | Outbox, int]]:
        self._run.on_traffic()
        posting = self._poster.plan(batch, self.now())
        receipts = self._poster.queue(posting, self.now())
        self._deal(posting.steered)
        self._start([sender for _, sender in posting.pieces])
        return receipts

    def sleep(self, peers: set[int], until: float, call: str, expects_timeout: bool) -> None:
        awaited = f" for rank {min(peers)}" if len(peers) == 1 else ""
        self.changed.wait(until - self.now(), why=call + awaited, binding=expects_timeout)

    def resume(self) -> None:
        """Reading is never paused here."""

    def silent(self, peer: int) -> bool:
        return peer in self.lost

    def connection_count(self) -> int:
        return len(self._senders)

    def bytes_moved(self) -> int:
        sent = sum(sender.connection.progress() for sender in self._senders.values())
        return sent + self.counters["bytes_received"]

    def leave(self) -> None:
        self._leaving = True

    def unconfirmed(self) -> set[int]:
        carried = {sender.peer for sender in self._senders.values() if sender.carrying}
        return (carried | self._dispatcher.owed()) - self.lost.keys()

    def fail(self, error: SwitchsumError) -> None:
        self.failure = self.failure or error
        self.changed.notify_all()

    def stop(self) -> None:
        self.fail(ClosedError("the job is closed"))
        self._clock.cancel(self._alarm)
        self.counters["resent"] += sum(sender.connection.close() for sender in self._senders.values())
        self._clock.call_at(self.now() + self._context.description.round_trip_s, self._be_gone)

    def abandon(self) -> None:
        """A forked child shares nothing with the virtual clock."""

    def _be_gone(self) -> None:
        self.lost[self._rank] = "has left the job"
        for rank, awaited in self._run.awaiting.items():
            if awaited[self._rank] > 0:
                self._run.changed[rank].notify_all()

    def _start(self, senders: Iterable[_Sender]) -> None:
        for sender in senders:
            if self._lanes.waits(sender):
                self._wake_by(self.now() + LONGEST_WAIT_S / 8)
            else:
                while sender.held:
                    sender.connection.send(sender.held.pop(0))

    def _deal(self, peers: Iterable[int]) -> None:
        given, due_at = self._dispatcher.deal(self.now(), peers)
        self._start(given)
        self._wake_by(due_at)

    def _wake_by(self, at_s: float) -> None:
        if at_s < self._alarm_at:
            self._clock.cancel(self._alarm)
            self._alarm, self._alarm_at = self._clock.call_at(at_s, self._keep_house), at_s

    def _keep_house(self) -> None:
        self._alarm_at = math.inf
        self._lanes.expire(self.now())
        self._start([sender for sender in self._senders.values() if sender.held])
        self._deal(self._dispatcher.owed())

    def _sender(self, peer: int, ports: tuple[int, ...], slowness: float) -> _Sender:
        """The model's timer starts from the slowest link, so a narrow path needs no shorter packets."""
        if (peer, port := ports[0]) not in self._senders:
            description = self._context.description
            own, other = (self._hosts[description.ranks[rank].host] for rank in (self._rank, peer))
            sender = self._senders[peer, port] = _Sender(peer)
            sender.connection = StreamConnection(
                own.network,
                (own.node, other.node),
                (port, description.flow_port),
                description.round_trip_s,
                functools.partial(self._deliver, sender),
                SPRAY_TOS if description.multipath == "spray" else 0,
                FLOW_PATIENCE if description.adaptive else 0,
            )
        return self._senders[peer, port]

    def _deliver(self, sender: _Sender, piece: bytearray) -> None:
        number, offset, length, serial, key, envelope_bytes = framing.PIECE.unpack_from(piece)
        start, mailbox = framing.PIECE.size + envelope_bytes, self._run.mailboxes[sender.peer]
        if envelope_bytes:
            sender.envelopes[key] = bytes(piece[framing.PIECE.size : start])
        if not serial or self._serials[sender.peer].is_new(serial):
            space = mailbox.space_for(self._rank, number, sender.envelopes[key], offset, length)
            space[:] = memoryview(piece)[start:]
            self._run.counters[sender.peer]["bytes_received"] += length
            if mailbox.filled(self._rank, number, length):
                self._run.changed[sender.peer].notify_all()
        blocked = sender.written_bytes < sender.queued_bytes
        sender.delivered_bytes += len(piece)
        if serial:
            self._deal([sender.peer])
        elif self._lanes.leads(sender) and not sender.carrying:
            self._start(self._lanes.step_aside(sender))
        if blocked or self._leaving:
            self.changed.notify_all()
