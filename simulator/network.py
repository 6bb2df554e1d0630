"""The C event loop of network.c: switches, cables, hosts' cards and the model of TCP."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

from switchsum.hostlib.protocol import fragments
from switchsum.hostlib.protocol.feedback import Feedback
from switchsum.softswitch.compiler.build import driver_library
from switchsum.softswitch.runtime.native import open_library

PS_A_SECOND = 10**12
NEVER = 2**64 - 1
REACHED, IDLE, DELIVERED, BUSY = -1, -2, -3, -4

_FUNCTIONS = {
    "network_create": "p uu",
    "network_destroy": "- p",
    "network_set_switch": "- puppp",
    "network_set_host": "- puppupuuuu",
    "network_inject": "- puupu",
    "network_run": "i pu",
    "network_delivered": "u ppu",
    "host_next_port": "i pu",
    "host_receive": "- puuopp",
    "host_send": "- puopu",
    "host_send_run": "- pupuupup",
    "host_post": "- ppoou",
    "connection_open": "p puuuuuu",
    "connection_close": "u p",
    "connection_progress": "u p",
    "connection_detour": "u p",
    "connection_adapt": "- pu",
    "connection_feedback": "- pp",
    "capture_open": "p p",
    "capture_flush": "i pu",
}


class Cable(ctypes.Structure):
    """One direction of a link. cables.h explains the fields."""

    _FIELDS = "node port connected cut duplicate_ppm reorder_ppm reorder_ps dropped_by_cut"
    _fields_ = [*((name, ctypes.c_uint64) for name in _FIELDS.split()), ("capture", ctypes.c_void_p)]


class _Head(ctypes.Structure):
    _fields_ = (("now_ps", ctypes.c_uint64), ("crossings", ctypes.c_uint64))


@functools.cache
def library() -> ctypes.CDLL:
    sources = (Path(__file__).with_name("network.c"), Path(fragments.__file__).with_name("fragments.h"))
    return open_library(driver_library(*sources), _FUNCTIONS, ctypes.PyDLL)


class EventNetwork:
    """`state.now_ps` is the time, and `state.crossings` counts the frames that have crossed a link."""

    def __init__(self, nodes: int, seed: int) -> None:
        self.library = library()
        self.handle: int = self.library.network_create(nodes, seed)
        self.state = _Head.from_address(self.handle)
        self.wakers: dict[int, Callable[[], None]] = {}  # By a host's number.
        self.pieces: dict[int, tuple[StreamConnection, bytes, bytearray]] = {}
        self.piece_names = itertools.count()
        self._delivered = (ctypes.c_uint64 * 64)()

    def deliver(self) -> None:
        while count := self.library.network_delivered(self.handle, self._delivered, len(self._delivered)):
            for name in self._delivered[:count]:
                if piece := self.pieces.pop(name, None):  # An earlier one may have closed its connection.
                    piece[0].under_way.remove(name)
                    piece[0].on_piece(piece[2])

    def close(self) -> None:
        if self.handle:
            self.state = _Head.from_buffer_copy(self.state)
            self.library.network_destroy(self.handle)
            self.handle = 0


class StreamConnection:
    """One direction of a modelled TCP connection. Each piece that is sent reaches `on_piece`, in order."""

    def __init__(
        self,
        network: EventNetwork,
        hosts: tuple[int, int],
        ports: tuple[int, int],
        round_trip_s: float,
        on_piece: Callable[[bytearray], None],
        tos: int = 0,
        moves_after: int = 0,
    ) -> None:
        """After `moves_after` timeouts in a row it takes a detour. With 0 it never does."""
        self._network, self.on_piece = network, on_piece
        self.under_way: set[int] = set()
        round_trip_ps = max(1, round(round_trip_s * PS_A_SECOND))
        self._handle = network.library.connection_open(network.handle, *hosts, *ports, tos, round_trip_ps)
        network.library.connection_adapt(self._handle, moves_after)

    def send(self, data: bytes) -> None:
        if self._handle:
            network, target = self._network, bytearray(len(data))
            name = next(network.piece_names)
            network.pieces[name] = (self, data, target)
            self.under_way.add(name)
            network.library.host_post(network.handle, self._handle, data, target, name)

    def feedback(self) -> Feedback:
        counts = (ctypes.c_uint64 * 4)()
        self._network.library.connection_feedback(self._handle, counts)
        return Feedback(0.0, counts[0] / PS_A_SECOND, *counts[1:])

    def detoured(self) -> bool:
        return bool(self._handle and self._network.library.connection_detour(self._handle))

    def progress(self) -> int:
        """How many segments have been acknowledged."""
        return self._network.library.connection_progress(self._handle) if self._handle else 0

    def close(self) -> int:
        """Drop what is under way. Returns how many segments were sent again."""
        handle, self._handle = self._handle, 0
        while self.under_way:
            del self._network.pieces[self.under_way.pop()]
        return self._network.library.connection_close(handle) if handle and self._network.handle else 0
