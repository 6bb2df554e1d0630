"""One rank's connections, and the thread that serves them.

A caller writes what the kernel takes at once; the thread writes the rest and does all the reading.
Callers hold `changed` around every method but `stop` and `abandon`.

A rank that leaves first waits until its peers have read everything, and only then closes the
connections that they dialled. So the end of such a connection says that no more will come.
"""

from __future__ import annotations

import errno
import math
import os
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from switchsum.hostlib.errors import ClosedError, JobError, PeerError, SwitchsumError
from switchsum.hostlib.flows import framing
from switchsum.hostlib.flows.chunks import Outbox
from switchsum.hostlib.flows.connections import (
    IncomingConnection,
    OutgoingConnection,
    listen,
    look_for_detours,
)
from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.leaf_queue import Wiring
from switchsum.hostlib.flows.mailbox import Mailbox
from switchsum.hostlib.flows.poller import Poller
from switchsum.hostlib.flows.posting import Batch, Poster
from switchsum.hostlib.flows.receiver import Receiver
from switchsum.hostlib.sockets.detours import STIRRED_S

REDIAL_S = 0.02
DEAL_S = 0.02  # No event tells of an acknowledgement, so the dispatcher looks this often for one.
LEAST_CHUNK_BYTES = 64 << 10  # A chunk wakes both ends about twice, however short it is.
HOUSEKEEPING_S, IDLE_HOUSEKEEPING_S = 0.25, 1.0
START_GRACE_S = 5.0  # Ranks start to listen at nearly the same time; a refusal after this means "left".
STOP_S = 5.0
CLOSED_BY_PEER = (0, errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE, errno.ENOTCONN)


class Transport:
    def __init__(self, context: Context) -> None:
        self._lock = threading.Lock()
        self.changed = threading.Condition(self._lock)
        self.counters: Counter[str] = Counter()
        self.failure: SwitchsumError | None = None
        self.lost: dict[int, str] = {}  # Why each of these peers can no longer be sent to.

        self._context, self._adaptive = context, context.description.adaptive
        self._poster = Poster(
            context,
            Wiring(self._connection, self.changed.notify_all, self.counters, DEAL_S, LEAST_CHUNK_BYTES),
        )
        self._lanes, self._dispatcher = self._poster.lanes, self._poster.dispatcher
        self._started_at = self._stirred_at = time.monotonic()
        self._longest_nap_s = 0.0  # Of the thread, before it next looks.
        self._outgoing: dict[int, list[OutgoingConnection]] = {}
        self._redials: list[OutgoingConnection] = []
        self._leaving = False

        self._listener = listen(context.description, context.rank)
        self._poller = Poller(self._listener)
        self._receiver = Receiver(context, self._listener, self._poller, self.counters, self._lose)
        self.mailbox, self.awaited = self._receiver.mailbox, self._receiver.awaited
        self._thread = threading.Thread(target=self._serve, name="switchsum-flows", daemon=True)
        self._thread.start()

    def post(self, batch: Batch) -> Sequence[tuple[OutgoingConnection | Outbox, int]]:
        """Queue messages for other ranks, planned together, and start writing them."""
        posting = self._poster.plan(batch, time.monotonic())
        try:
            receipts = self._poster.queue(posting, time.monotonic())
            if posting.steered:
                self._deal(posting.steered)
            self._start({connection: None for _, connection in posting.pieces})
        except BaseException:  # Ctrl-C here leaves it unknown what was written.
            for peer, _ in batch:
                self._lose(peer, "was cut off by an interrupted send")
            raise
        self._rouse()
        return receipts

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, peers: set[int], until: float, call: str, expects_timeout: bool) -> None:
        """Wait for a change. A connection is kept to each of `peers`, to see it leave."""
        for peer in peers:
            if peer != self._context.rank and peer not in self._outgoing and peer not in self.lost:
                self._connection(peer, self._poster.chooser.any_ports(self._context.description, peer))
        paused = self._receiver.paused
        held_back = paused and any(connection.peer in peers for connection in paused)
        self.resume()
        if not held_back:
            self.changed.wait(until - time.monotonic())

    def resume(self) -> None:
        """Let paused connections go on, if there is room for them now."""
        if self._receiver.paused:
            for connection in list(self._receiver.paused):
                self._receiver.read(connection)
            self._announce()

    def silent(self, peer: int) -> bool:
        """Whether nothing more can come from `peer`."""
        return peer in self.lost and not any(each.peer == peer for each in self._receiver.connections)

    def connection_count(self) -> int:
        return sum(map(len, self._outgoing.values()))

    def bytes_moved(self) -> int:
        """Changes whenever a message makes progress. It takes the lock itself."""
        with self.changed:
            written = sum(connection.written_bytes for connection in self._all_outgoing())
            read = sum(connection.read_bytes for connection in self._receiver.connections)
            return written + read - self.counters["nudges"] * len(framing.NUDGE)

    def leave(self) -> None:
        """End each stream after its last byte. The peer closes the connection when it has read that far."""
        self._leaving, self._receiver.holds_back = True, False
        self.resume()
        self._end_streams()
        self._rouse()

    def unconfirmed(self) -> set[int]:
        """After `leave`, the peers that have yet to read all that was sent to them."""
        return set(self._outgoing) | self._dispatcher.owed()

    def stop(self) -> None:
        with self.changed:
            self.failure = ClosedError("the job is closed")
            self.changed.notify_all()
            self._poller.ring()
        self._thread.join(STOP_S)
        with self.changed:
            self._close_descriptors()
            self.mailbox = self._receiver.mailbox = Mailbox()

    def abandon(self) -> None:
        """In a forked child. The poller and the sockets are the parent's too, so only close them."""
        self.changed = threading.Condition(threading.Lock())  # The old one may be held for ever.
        self.failure = ClosedError("the job belongs to the process that this one was forked from")
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        self._listener.close()
        for incoming in self._receiver.connections:
            incoming.socket.close()
        for outgoing in self._all_outgoing():
            outgoing.socket.close()
        self._poller.close()

    def _serve(self) -> None:
        try:
            kept_at = dealt_at = -math.inf
            while True:
                events = self._poller.wait(self._longest_nap_s)
                with self._lock:
                    if self.failure:
                        return
                    now = time.monotonic()
                    if self._redials or now >= kept_at + HOUSEKEEPING_S:
                        self._keep_house(kept_at := now)
                    if self._adaptive and now >= dealt_at + DEAL_S:
                        self._deal(self._dispatcher.owed(), DEAL_S / 2)
                        self._end_streams()
                        dealt_at = time.monotonic()
                    for descriptor, mask in events:
                        self._stirred_at = now
                        self._handle(descriptor, mask)
                    self._longest_nap_s = self._nap_s(now)
                    self._announce()
        except Exception as error:  # Callers must hear of it, or they would wait out their deadlines.
            with self.changed:
                self.failure = self.failure or JobError(f"rank {self._context.rank}'s flows failed: {error}")
                self.changed.notify_all()

    def _announce(self) -> None:
        """Last in a turn. A caller that woke sooner would only go back to sleep on the lock."""
        if self._receiver.has_news:
            self._receiver.has_news = False
            self.changed.notify_all()

    def _nap_s(self, now: float) -> float:
        if self._redials:
            return REDIAL_S
        if self._adaptive and (self._leaving or self._dispatcher.expectant):
            return DEAL_S
        return HOUSEKEEPING_S if now < self._stirred_at + STIRRED_S else IDLE_HOUSEKEEPING_S

    def _rouse(self) -> None:
        now = self._stirred_at = time.monotonic()
        if (nap_s := self._nap_s(now)) < self._longest_nap_s:
            self._longest_nap_s = nap_s
            self._poller.ring()

    def _handle(self, descriptor: int, mask: int) -> None:
        connection = self._poller.take(descriptor)
        if isinstance(connection, IncomingConnection):
            self._receiver.read(connection)
        elif isinstance(connection, OutgoingConnection):
            written_bytes = connection.written_bytes
            self._serve_outgoing(connection, mask)
            if self._leaving or connection.written_bytes > written_bytes:
                self.changed.notify_all()
            if not self._poller.awaits_room(connection):
                self._deal([connection.peer])
        elif descriptor == self._listener.fileno():
            self._receiver.accept()

    def _keep_house(self, now: float) -> None:
        for connection in [c for c in self._redials if now >= c.dialled_at + REDIAL_S]:
            self._redials.remove(connection)
            connection.dial()
            self._poller.watch(connection, select.EPOLLOUT)
        self._let_go(self._lanes.expire(now))
        unsettled = [connection for connection in self._all_outgoing() if not connection.settled]
        if self._adaptive:
            look_for_detours(self._listener, [*self._receiver.connections, *unsettled])
        self._nudge(unsettled)
        if self._receiver.keep_house(now) or unsettled:
            self._stirred_at = now

    def _all_outgoing(self) -> list[OutgoingConnection]:
        return [connection for group in self._outgoing.values() for connection in group]

    def _connection(self, peer: int, ports: tuple[int, ...], slowness: float = 1.0) -> OutgoingConnection:
        """Connections outlive a change of paths: a link that returns makes their ports right again."""
        unfit = []
        for connection in self._outgoing.get(peer, ()):
            if connection.port in ports:
                if (connection.slowness > 1) == (slowness > 1):
                    return connection
                unfit.append(connection)
        if len(unfit) > 1:
            return unfit[1]
        connection = OutgoingConnection(self._context, peer, ports, slowness, self._poller.await_room)
        connection.enqueue(framing.GREETING.pack(self._receiver.token, self._context.rank))
        self._outgoing.setdefault(peer, []).append(connection)
        self._poller.watch(connection, select.EPOLLOUT)
        return connection

    def _start(self, connections: Iterable[OutgoingConnection]) -> None:
        for connection in connections:
            if connection.established and connection.peer not in self.lost:
                self._write(connection)

    def _deal(self, peers: Iterable[int], rested_s: float = 0.0) -> None:
        while self._adaptive and (given := self._dispatcher.deal(time.monotonic(), peers, rested_s)[0]):
            self._start(given)
            # A path has room for more at once only if the kernel has sent all that it was given.
            more, waits, rested_s = self._dispatcher.has_more, self._poller.awaits_room, 0.0
            peers = [each.peer for each in given if more(each.peer) and not waits(each)]
            if not peers:
                return

    def _end_streams(self) -> None:
        if not self._leaving:
            return
        owed = self._dispatcher.owed()
        for connection in self._all_outgoing():
            if connection.peer in owed:
                continue
            if connection.queued_bytes == framing.GREETING.size:
                self._drop_outgoing(connection)
            elif not connection.ending:
                connection.ending = True
                self._dispatcher.forget(connection.peer)  # It must not look at a socket that has closed.
                self._start([connection])

    def _serve_outgoing(self, connection: OutgoingConnection, mask: int) -> None:
        if mask == select.EPOLLOUT:  # SO_ERROR may then hold a passing ICMP error, which TCP rides out.
            connection.established = True
            self._receiver.seen.setdefault(connection.peer, time.monotonic())
            self._write(connection)
            return
        error = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if connection.established and connection.ending and error in CLOSED_BY_PEER:
            self._drop_outgoing(connection)
        elif not connection.established and self._worth_redialling(connection, error):
            self._poller.watch(connection, 0)
            connection.socket.close()
            self._redials.append(connection)
        else:
            self._give_up(connection.peer, error)

    def _worth_redialling(self, connection: OutgoingConnection, error: int) -> bool:
        if error == errno.ECONNREFUSED:
            dialled_early = connection.dialled_at < self._started_at + START_GRACE_S
            return dialled_early and connection.dialled_at < self._receiver.seen.get(
                connection.peer, math.inf
            )
        return error in (errno.ETIMEDOUT, errno.EHOSTUNREACH)  # The path may return.

    def _write(self, connection: OutgoingConnection) -> None:
        if self._lanes.waits(connection):
            self._poller.watch(connection, select.EPOLLIN)
            return
        try:
            connection.write()
            if self._lanes.leads(connection) and connection.drained():
                self._let_go(self._lanes.step_aside(connection))
            if connection.ending and connection.idle:
                connection.socket.shutdown(socket.SHUT_WR)
        except OSError as error:
            self._give_up(connection.peer, error.errno or 0)
        else:
            more = self._adaptive and self._dispatcher.has_more(connection.peer)
            done = connection.drained() if more else connection.idle
            done = done and not self._lanes.leads(connection)
            self._poller.watch(connection, select.EPOLLIN | (0 if done else select.EPOLLOUT))

    def _nudge(self, connections: list[OutgoingConnection]) -> None:
        """Queue a few bytes behind stalled data, whose acknowledgement shows TCP what was lost.

        A cut loses both data and acknowledgements. The first answer after it covers more than was resent,
        so TCP takes its timeout for a mistake, and would wait out another for the rest.
        """
        for connection in connections:
            if not connection.ending and connection.peer not in self.lost and connection.stalled():
                connection.enqueue(framing.NUDGE)
                self._write(connection)
                self.counters["nudges"] += 1

    def _let_go(self, connections: list[OutgoingConnection]) -> None:
        for connection in connections:
            if connection.established:
                self._poller.await_room(connection)

    def _give_up(self, peer: int, error: int) -> None:
        if error in CLOSED_BY_PEER:
            self._lose(peer, "has left the job")
            return
        reason = f"cannot be reached ({os.strerror(error)})"
        self._lose(peer, reason)
        # The peer sees nothing of this, and would wait for messages whose `send` has long returned.
        self._context.fail(PeerError(f"rank {peer} ({self._context.description.ranks[peer].host}) {reason}"))

    def _lose(self, peer: int, reason: str) -> None:
        self.lost.setdefault(peer, reason)
        self._dispatcher.forget(peer)
        for connection in list(self._outgoing.get(peer, ())):
            self._drop_outgoing(connection)
        self.changed.notify_all()

    def _drop_outgoing(self, connection: OutgoingConnection) -> None:
        self._let_go(self._lanes.step_aside(connection))
        self._poller.watch(connection, 0)
        connection.socket.close()
        if connection in self._redials:
            self._redials.remove(connection)
        group = self._outgoing.get(connection.peer, [])
        if connection in group:
            group.remove(connection)
            if not group:
                del self._outgoing[connection.peer]
