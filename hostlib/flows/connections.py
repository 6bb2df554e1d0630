"""The two ends of a flow connection. Neither ever blocks.

Data goes one way only, from the end that dialled, because that end's source port picks the spine.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable

from switchsum.hostlib.description import SPRAY_TOS, JobDescription
from switchsum.hostlib.errors import JobError
from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.framing import GREETING, HeaderWriter, StreamParser
from switchsum.hostlib.protocol.feedback import Feedback
from switchsum.hostlib.sockets.detours import FLOW_PATIENCE, Detour, draw_tos

READ_AHEAD_BYTES = 16 << 10  # Lets one system call fetch a small message with its header.
WAKE_BYTES = 128 << 10
BUFFERS_PER_WRITE = 64
LISTEN_BACKLOG = 1024
STALLED_MS = 200
LEAST_SEGMENT_BYTES = 1460
PATIENCE_S = 900.0  # About Linux's own. With the cap below, it would give up on a connection in 15 s.
NO_BYTES = memoryview(b"")

SIOCOUTQ, SIOCOUTQNSD = 0x5411, 0x894B  # The bytes that are unacknowledged, and unsent.
TCP_INFO = struct.Struct("2xB21xI16xI")  # Timeouts in a row, packets in flight, and ms since the last left.
TCP_RTO_MAX_MS = 44  # From Linux 6.15 on.
TCP_OPTIONS: tuple[tuple[int, int | bytes], ...] = (
    # Reno is built into every kernel and heeds the switches' ECN marks. BBR, the default on some, does not.
    (socket.TCP_CONGESTION, b"reno"),
    # A timer that doubled without limit could sleep on long after the controller has repaired a path.
    (TCP_RTO_MAX_MS, 1000),
)


def listen(description: JobDescription, rank: int) -> socket.socket:
    own = description.ranks[rank]
    try:
        listener = socket.create_server((own.address, description.flow_port), backlog=LISTEN_BACKLOG)
    except OSError as error:
        hint = {
            errno.EADDRINUSE: f"; is another run of tenant {description.tenant} still going?",
            errno.EADDRNOTAVAIL: f"; this rank belongs on host {own.host}",
        }.get(error.errno or 0, "")
        raise JobError(
            f"rank {rank} cannot listen on {own.address}:{description.flow_port}: "
            f"{os.strerror(error.errno or 0)}{hint}"
        ) from None
    listener.setblocking(False)
    return listener


def look_for_detours(
    listener: socket.socket, connections: Iterable[OutgoingConnection | IncomingConnection]
) -> None:
    # Each answer to a caller that cannot be reached then takes another path.
    listener.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, draw_tos())
    for connection in connections:
        if connection.detour and connection.socket.fileno() >= 0:
            connection.detour.look()


class OutgoingConnection:
    """The sending end. It queues views of the callers' arrays, not copies."""

    def __init__(
        self,
        context: Context,
        peer: int,
        ports: tuple[int, ...],
        slowness: float,
        await_room: Callable[[OutgoingConnection], None],
    ) -> None:
        self.peer, self.slowness, self._await_room = peer, slowness, await_room
        self.established = self.ending = False
        self.headers = HeaderWriter()
        self.queued_bytes = 0  # Both count from the start of the stream.
        self.written_bytes = 0
        self._acknowledged_bytes = GREETING.size  # As last seen; nobody waits for a greeting alone.
        self._queue: deque[memoryview] = deque()
        self._description, self._rank = context.description, context.rank
        self._ports = ports
        self._patience_s = max(context.timeout_s, PATIENCE_S)
        self._wakes_when_sent = False
        self.dial()

    def dial(self) -> None:
        """Start connecting, from the first of the ports that is free."""
        description = self._description
        self.dialled_at = time.monotonic()
        try:
            for port in self._ports:
                self.socket, self.port = _new_socket(description.multipath == "spray", self._patience_s), port
                if self.slowness > 1:
                    # Each flow keeps two packets in a queue. Full ones would wait until TCP resent them.
                    segment_bytes = max(LEAST_SEGMENT_BYTES, int(description.packet_bytes / self.slowness))
                    self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, segment_bytes)
                try:
                    self.socket.bind((description.ranks[self._rank].address, port))
                    self.socket.connect((description.ranks[self.peer].address, description.flow_port))
                except BlockingIOError:
                    pass
                except OSError as error:
                    self.socket.close()
                    if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                        continue
                    raise
                self.detour = Detour(self.socket, FLOW_PATIENCE) if description.adaptive else None
                return
            reason = f"the source ports {', '.join(map(str, self._ports))} are all in use"
        except OSError as error:
            reason = str(error.strerror)
        raise JobError(f"rank {self._rank} cannot connect to rank {self.peer}: {reason}")

    @property
    def idle(self) -> bool:
        return not self._queue

    @property
    def settled(self) -> bool:
        """Whether it is open, and all that it was given is known to have arrived."""
        return self.established and not self.ending and self.queued_bytes <= self._acknowledged_bytes

    @property
    def carrying(self) -> bool:
        """Whether a message is still to be written."""
        return self.queued_bytes > max(self.written_bytes, GREETING.size)

    def drained(self) -> bool:
        """Whether the kernel has sent all that was queued. If not, it asks to be polled for that moment."""
        if self._queue:
            return False
        unsent = self._held_bytes(SIOCOUTQNSD)
        self._wake_when_sent(bool(unsent))
        if unsent:
            self._await_room(self)
        return not unsent

    def arrived_bytes(self) -> int:
        return self.written_bytes and self.written_bytes - self._held_bytes(SIOCOUTQ)

    def feedback(self) -> Feedback:
        return self.detour.feedback() if self.detour and self.established else Feedback()

    def detoured(self) -> bool:
        return bool(self.detour and self.detour.taken)

    def stalled(self) -> bool:
        """Whether the kernel waits in vain for an acknowledgement, and has nothing new to send."""
        if self._queue or self.written_bytes <= self._acknowledged_bytes or self._held_bytes(SIOCOUTQNSD):
            return False
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
        timeouts, in_flight, silent_ms = TCP_INFO.unpack(info)
        if not in_flight:
            self._acknowledged_bytes = self.written_bytes
        # Each nudge puts the first timeout off, and a detour needs that timeout.
        return bool(in_flight and (timeouts or (silent_ms >= STALLED_MS and not self.detour)))

    def _held_bytes(self, request: int) -> int:
        return int.from_bytes(fcntl.ioctl(self.socket.fileno(), request, bytes(4)), sys.byteorder)

    def _wake_when_sent(self, wanted: bool) -> None:
        if wanted != self._wakes_when_sent:
            self._wakes_when_sent = wanted
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, int(wanted))

    def enqueue(self, *buffers: bytes | memoryview) -> None:
        for buffer in filter(len, buffers):
            self._queue.append(memoryview(buffer))
            self.queued_bytes += len(buffer)

    def write(self) -> None:
        """Hand the kernel as much as it will take."""
        queue = self._queue
        if queue:
            self._wake_when_sent(False)  # Or it would take no more than it can send at once.
        while queue:
            try:
                count = self.socket.sendmsg(
                    itertools.islice(queue, BUFFERS_PER_WRITE), (), socket.MSG_NOSIGNAL
                )
            except BlockingIOError:
                return
            self.written_bytes += count
            while queue and count >= len(queue[0]):
                count -= len(queue.popleft())
            if count:
                queue[0] = queue[0][count:]
                return

    def detach(self) -> None:
        """Copy what is still queued, for a caller that stops waiting and may then change its array."""
        self._queue = deque(v if isinstance(v.obj, bytes) else memoryview(bytes(v)) for v in self._queue)


class IncomingConnection:
    """The receiving end. It reads straight into the buffers that its parser yields."""

    parser: StreamParser

    def __init__(self, accepted: socket.socket, description: JobDescription) -> None:
        adaptive, self._packet_bytes = description.adaptive, description.packet_bytes
        accepted.setblocking(False)
        if adaptive:  # It has the listener's detour. With none, acknowledgements return on the flow's path.
            accepted.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, 0)
        self.detour = Detour(accepted, FLOW_PATIENCE) if adaptive else None
        self.socket = accepted
        self.peer: int | None = None  # Known once the greeting has been checked.
        self.accepted_at = time.monotonic()
        self.read_bytes = 0
        self._target: memoryview | None = None
        self._ahead = NO_BYTES
        self.wakes_at_bytes = 1

    @property
    def paused(self) -> bool:
        return self._target is None

    def read(self, scratch: memoryview) -> None:
        """Read once, unless paused. Raises EOFError at the end of the stream."""
        if self._target is None:
            return
        try:
            count = self.socket.recvmsg_into([self._target, scratch])[0]
        except BlockingIOError:
            return
        if not count:
            raise EOFError
        direct = min(count, len(self._target))
        self.read_bytes += count
        self._target = self._target[direct:]
        self._ahead = scratch[: count - direct]
        self.advance()
        if self._ahead:  # It has paused, and other connections use the same scratch.
            self._ahead = memoryview(bytes(self._ahead))

    def wake_for_many(self) -> None:
        """Poll readable only once a long piece's next stretch is in. Nobody can use a part of one."""
        wanted = len(self._target or b"")
        wanted = min(wanted, WAKE_BYTES) if wanted > self._packet_bytes else 1
        if wanted != self.wakes_at_bytes:
            self.wakes_at_bytes = wanted
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wanted)

    def advance(self) -> None:
        """Run the parser over what was read ahead, until it needs more or pauses."""
        target, ahead = self._target, self._ahead
        while target or (target := next(self.parser)) is not None:
            count = len(target)
            if count > len(ahead):
                target[: len(ahead)] = ahead
                target, ahead = target[len(ahead) :], NO_BYTES
                break
            target[:] = ahead[:count]
            target, ahead = None, ahead[count:]
        self._target, self._ahead = target, ahead


def _new_socket(spray: bool, patience_s: float) -> socket.socket:
    new = socket.socket()
    new.setblocking(False)
    # One source port serves every peer behind a leaf, and the next run too, despite TIME_WAIT.
    new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    new.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    new.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(1000 * patience_s, 2**31 - 1)))
    if spray:
        new.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, SPRAY_TOS)
    for option, value in TCP_OPTIONS:
        with contextlib.suppress(OSError):  # A kernel that refuses one keeps its default, which also works.
            new.setsockopt(socket.IPPROTO_TCP, option, value)
    return new
