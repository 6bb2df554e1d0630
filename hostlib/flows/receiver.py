"""Accepts a rank's incoming connections, and reads their pieces into its mailbox. The transport locks."""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from switchsum.hostlib.flows import framing
from switchsum.hostlib.flows.connections import READ_AHEAD_BYTES, IncomingConnection
from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.mailbox import Mailbox
from switchsum.hostlib.flows.poller import Poller

GREETING_S = 30.0


class Receiver:
    def __init__(
        self,
        context: Context,
        listener: socket.socket,
        poller: Poller,
        counters: Counter[str],
        lose: Callable[[int, str], None],
    ) -> None:
        """`lose` takes a peer whose stream cannot be read, and the reason."""
        self.mailbox = Mailbox()
        self.connections: set[IncomingConnection] = set()
        self.paused: set[IncomingConnection] = set()
        self.awaited: Counter[int] = Counter()  # Peers that a caller waits for; they are never held back.
        self.seen: dict[int, float] = {}  # When each peer was first known to have started.
        self.holds_back = True
        self.has_news = False  # For the callers that wait.
        self.token = framing.run_token(context.description.admission, context.run)
        self._context, self._listener, self._poller = context, listener, poller
        self._counters, self._lose = counters, lose
        self._serials: dict[int, framing.Serials] = defaultdict(framing.Serials)
        self._scratch = memoryview(bytearray(READ_AHEAD_BYTES))

    def accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            while True:
                connection = IncomingConnection(self._listener.accept()[0], self._context.description)
                connection.parser = self._parse(connection)
                self.connections.add(connection)
                self.read(connection)

    def read(self, connection: IncomingConnection) -> None:
        try:
            if was_paused := connection.paused:  # As a new one is.
                connection.advance()
            connection.read(self._scratch)
            connection.wake_for_many()
        except (EOFError, OSError):
            self._drop(connection)
        except (ValueError, TypeError, struct.error, MemoryError) as error:
            self._counters["refused"] += 1
            self._drop(connection)
            if connection.peer is not None:
                self._lose(connection.peer, f"sent a message that cannot be received ({error})")
        else:
            if connection.paused:
                self.paused.add(connection)
                self._poller.watch(connection, 0)
            elif was_paused:
                self.paused.discard(connection)
                self._poller.watch(connection, select.EPOLLIN)

    def keep_house(self, now: float) -> bool:
        """Returns whether a long piece is arriving."""
        arriving = [connection for connection in self.connections if connection.wakes_at_bytes > 1]
        for connection in arriving:  # Slow progress is progress.
            self.read(connection)
        for stranger in [c for c in self.connections if c.peer is None and now > c.accepted_at + GREETING_S]:
            self._drop(stranger)
        return bool(arriving)

    def _parse(self, connection: IncomingConnection) -> framing.StreamParser:
        peer = connection.peer = yield from framing.read_greeting(self.token, self._context.size)
        self.seen.setdefault(peer, time.monotonic())
        envelopes: dict[int, bytes] = {}
        while True:
            number, offset, length, serial, envelope = yield from framing.read_header(envelopes)
            while self.holds_back and not (self.mailbox.has_room(peer, number) or self.awaited[peer]):
                yield None
            if serial:  # Read in place, a copy that stalls halfway could later write to a caller's array.
                yield (payload := memoryview(bytearray(length)))
                if not self._serials[peer].is_new(serial):
                    continue
                self.mailbox.space_for(peer, number, envelope, offset, length)[:] = payload
            else:
                yield self.mailbox.space_for(peer, number, envelope, offset, length)
            self._counters["bytes_received"] += length
            self.has_news |= self.mailbox.filled(peer, number, length)

    def _drop(self, connection: IncomingConnection) -> None:
        self._poller.watch(connection, 0)
        connection.socket.close()
        self.connections.discard(connection)
        self.paused.discard(connection)
        self.has_news = True
