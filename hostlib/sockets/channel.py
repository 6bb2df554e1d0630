"""The control connection between a rank and its server: JSON messages, each with optional raw bytes."""

from __future__ import annotations

import contextlib
import json
import socket

from switchsum.hostlib.protocol.messages import LENGTHS, Message, pack_message
from switchsum.hostlib.sockets.detours import Detour

MAX_MESSAGE_BYTES = 40 << 20

_TCP_RTO_MAX_MS, _TCP_RTO_MIN_US = 44, 45  # Linux 6.15 and later.
KEEPALIVE_S = 2
VANISHED_S = 24 * 3600  # Links come back, and a rank that waits has a deadline of its own.

_DECODER = json.JSONDecoder()  # `json.loads` spends most of its time around a short message.


class Channel:
    """Never blocks: `send` queues what the socket will not take, and `flush` tries again."""

    def __init__(
        self, connection: socket.socket, limit_bytes: int = MAX_MESSAGE_BYTES, adaptive: bool = False
    ) -> None:
        self.detour = Detour(connection) if adaptive else None
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that comes back without the connection resets it at the next keepalive.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * VANISHED_S)
        with contextlib.suppress(OSError):  # One lost message would otherwise hold every rank for 200 ms.
            connection.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MIN_US, 10_000)
            connection.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, 1000)
        self.socket = connection
        self.limit_bytes = limit_bytes
        self.ended = False  # The peer closed the connection, or sent something that is no message.
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @property
    def backlogged(self) -> bool:
        return bool(self._outgoing)

    def send(self, message: Message, data: bytes = b"") -> None:
        self._outgoing += pack_message(message, data)
        self.flush()

    def flush(self) -> None:
        try:
            if self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # `receive` reports the end, after whatever the peer said last.

    def receive(self) -> list[tuple[Message, bytes]]:
        try:
            received = self.socket.recv(1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            received = b""
        self.ended |= not received
        self._incoming += received
        messages = []
        while len(self._incoming) >= LENGTHS.size:
            text_bytes, data_bytes = LENGTHS.unpack_from(self._incoming)
            middle = LENGTHS.size + text_bytes
            end = middle + data_bytes
            if end > self.limit_bytes:
                self.ended = True
            if end > min(self.limit_bytes, len(self._incoming)):
                break
            try:
                message = _DECODER.raw_decode(self._incoming[LENGTHS.size : middle].decode())[0]
            except (ValueError, RecursionError):
                message = None
            if not isinstance(message, dict) or "type" not in message:
                self.ended = True
                break
            messages.append((message, bytes(self._incoming[middle:end])))
            del self._incoming[:end]
        return messages
