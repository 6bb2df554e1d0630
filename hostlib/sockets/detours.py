"""Moves an open TCP connection off a path that has failed, with no help from a controller.

Its ports are fixed, but a leaf's hash also takes the DSCP, which each end can change for its own direction.
"""

from __future__ import annotations

import random
import socket
import struct
from typing import NamedTuple

from switchsum.hostlib.protocol.feedback import Feedback

LOOK_EVERY_S = 0.02
STIRRED_S = 3.0  # After a message. Any later copy comes from a TCP that has backed off, so looks can be rare.
FLOW_PATIENCE = 2  # A flow can wait, since its overdue chunks go another way meanwhile.
SLACK_US = 10_000  # On top of a round trip, before an answer is overdue.
KEPT_BY_SMOOTHING = 7 / 8  # Of TCP's average round trip, at each sample (RFC 6298).
DETOUR_DSCPS = range(2, 64)  # 0 is the usual one, and 1 asks for spraying.
FIRST_DETOUR_DSCP = 4  # The leaf's choice for it is about half a round from those for 0 and for 63.
WRAP = 2**32  # Of the kernel's counters.

_TCP_THIN_LINEAR_TIMEOUTS, _SYN_SENT, _ECN_BITS = 16, 2, 3
_INFO = struct.Struct("=BxB21xI16xI20xII24xI24xQ16xI36xII16xI4xI")
_random = random.SystemRandom()


class _Info(NamedTuple):
    """Of Linux's `tcp_info`."""

    state: int
    timeouts: int
    in_flight: int
    silent_ms: int  # Since it last sent data.
    round_trip_us: int
    deviation_us: int
    resent: int
    bytes_received: int
    segments_received: int
    delivered: int
    marked: int
    resent_needlessly: int
    out_of_order: int


def draw_tos() -> int:
    return _random.choice(DETOUR_DSCPS) << 2


def next_tos(tos: int) -> int:
    """One that a leaf sends another way, if it has three. Blind draws could fail until TCP backed off."""
    dscp = (tos >> 2) + 1
    return (dscp if tos and dscp in DETOUR_DSCPS else FIRST_DETOUR_DSCP) << 2


def recent_trip(earlier: float, smoothed: float, samples: int) -> float:
    """What the last samples say, with TCP's earlier average taken out of its present one; 0 if nothing.

    That average may be of queues that are long gone, and would make an idle connection's path look narrow.
    """
    kept = KEPT_BY_SMOOTHING**samples if earlier else 0.0
    return max(0.0, (smoothed - kept * earlier) / (1 - kept)) if samples else 0.0


class Detour:
    """One end of a connection. Call `look` often: each call can try one more path.

    The kernel has always resent, or answered a copy, before this sees it. That packet may yet get through.
    """

    def __init__(self, connection: socket.socket, patience: int = 0) -> None:
        """It waits for so many timeouts, or looks that find only copies: a long queue causes one too."""
        self._socket, self._patience, self._only_copies = connection, patience, 0
        self._tos = connection.getsockopt(socket.IPPROTO_IP, socket.IP_TOS) & ~_ECN_BITS
        self._answered = False  # Whether it has acknowledged anything since the last move.
        self._moved_at = -1  # The timeouts in a row at the last move.
        self._resending = False  # Whether it has resent anything since it was last acknowledged.
        if (
            not patience
        ):  # Each timeout is the chance to try another path, so the first few must not back off.
            connection.setsockopt(socket.IPPROTO_TCP, _TCP_THIN_LINEAR_TIMEOUTS, 1)
        self._seen = self._reported = self._info()._replace(state=0)

    @property
    def taken(self) -> bool:
        return bool(self._tos)

    def look(self) -> None:
        seen, info = self._seen, self._info()
        self._seen = info
        overdue = 1000 * info.silent_ms > info.round_trip_us + 2 * info.deviation_us + SLACK_US
        copies = info.segments_received - seen.segments_received - (info.out_of_order - seen.out_of_order)
        if info.delivered != seen.delivered or not info.in_flight:
            self._moved_at, self._resending = -1, False
        elif info.resent != seen.resent:
            self._resending = True
        self._only_copies = (
            self._only_copies + (copies > 0) if info.bytes_received == seen.bytes_received else 0
        )
        stuck = self._resending and info.timeouts > self._moved_at + (not overdue)
        stuck |= info.state == seen.state == _SYN_SENT
        if stuck and info.timeouts >= self._patience:
            self._moved_at = info.timeouts
            self._take(next_tos(self._tos))
        elif self._answered and copies > 0 and self._only_copies >= max(1, self._patience):
            self._take(next_tos(self._tos))  # That acknowledgement was lost.
        elif info.segments_received != seen.segments_received:
            self._answered = True

    def _take(self, tos: int) -> None:
        self._tos, self._answered = tos, False
        self._socket.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos)

    def feedback(self) -> Feedback:
        """For the path that its ports pick, to which it returns once nothing is in flight."""
        earlier, info = self._reported, self._info()
        self._reported = info
        delivered, resent = (info.delivered - earlier.delivered) % WRAP, (info.resent - earlier.resent) % WRAP
        lost = resent and max(0, resent - (info.resent_needlessly - earlier.resent_needlessly) % WRAP)
        if not self._tos:
            answers = (info.segments_received - earlier.segments_received) % WRAP
            trip_us = recent_trip(earlier.round_trip_us, info.round_trip_us, min(answers, delivered))
            return Feedback(0.0, trip_us / 1e6, delivered, (info.marked - earlier.marked) % WRAP, lost)
        if not info.in_flight:
            self._take(0)
        return Feedback(lost=lost and lost + delivered)  # Unless the timeout was a mistake, it carried none.

    def _info(self) -> _Info:
        raw = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
        return _Info._make(_INFO.unpack(raw.ljust(_INFO.size, b"\0")))  # An old kernel has fewer fields.
