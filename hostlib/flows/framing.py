"""The bytes on a flow connection: one greeting, then pieces of messages, in one direction only."""

from __future__ import annotations

import functools
import hashlib
import hmac
import struct
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from switchsum.hostlib.errors import ArgumentError

PROTOCOL_VERSION = 3
GREETING = struct.Struct("!16sH")  # The run's token, and the sender's rank.
# The message's number, offset, length, the piece's serial number, and its envelope's key and length.
PIECE = struct.Struct("!QQQQBH")  # The serial is 0 unless the piece may come twice.
NUDGE = bytes(PIECE.size)  # A piece with key 0, which belongs to no message.
ENVELOPE = struct.Struct("!q16sB")  # Tag, type and dimensions; then the shape and the label.
PLAIN_KINDS = "biufcmMSU"  # Types that their bytes and NumPy's short name describe in full.
KNOWN_ENVELOPES = 255  # A training job repeats a few, so each is worked out and sent once.
INTEGERS, ARRAYS = (int, np.integer), (np.ndarray, np.generic)

# Yields each buffer that it wants filled, or None while it has nowhere to put more.
StreamParser = Generator[memoryview | None, None, None]


@dataclass(slots=True)
class FlowMessage:
    tag: int
    array: np.ndarray
    label: str = ""  # Lets a collective compare the ranks' arguments without a round of its own.


class Serials:
    """Those that have come from one sender."""

    def __init__(self) -> None:
        self._lowest_missing, self._above = 1, set[int]()

    def is_new(self, serial: int) -> bool:
        """True once for each."""
        if serial < self._lowest_missing or serial in self._above:
            return False
        self._above.add(serial)
        while self._lowest_missing in self._above:
            self._above.remove(self._lowest_missing)
            self._lowest_missing += 1
        return True


class HeaderWriter:
    """One connection's. An envelope follows the first header that needs it, and later ones give its key."""

    def __init__(self) -> None:
        self._keys: dict[bytes, int] = {}

    def pack(self, number: int, offset: int, length: int, serial: int, envelope: bytes) -> bytes:
        if key := self._keys.get(envelope):
            return PIECE.pack(number, offset, length, serial, key, 0)
        if len(self._keys) == KNOWN_ENVELOPES:
            self._keys.clear()
        key = self._keys[envelope] = len(self._keys) + 1
        return PIECE.pack(number, offset, length, serial, key, len(envelope)) + envelope


def run_token(admission: str, run: int) -> bytes:
    """What tells this run's connections from those of any other tenant, run or protocol version."""
    return hashlib.sha256(f"{PROTOCOL_VERSION} {admission} {run}".encode()).digest()[:16]


def read_greeting(own_token: bytes, size: int) -> Generator[memoryview, None, int]:
    """Returns the sender's rank."""
    yield memoryview(greeting := bytearray(GREETING.size))
    token, peer = GREETING.unpack(greeting)
    if not hmac.compare_digest(token, own_token) or peer >= size:
        raise ValueError("the connection is not from this run")
    return int(peer)


def read_header(envelopes: dict[int, bytes]) -> Generator[memoryview, None, tuple[int, int, int, int, bytes]]:
    """Returns what `HeaderWriter.pack` was given. `envelopes` holds the connection's, by key."""
    header = bytearray(NUDGE)
    while header == NUDGE:
        yield memoryview(header)
    number, offset, length, serial, key, envelope_bytes = PIECE.unpack(header)
    if envelope_bytes:
        yield memoryview(envelope := bytearray(envelope_bytes))
        envelopes[key] = bytes(envelope)
    elif key not in envelopes:
        raise ValueError("a piece names an envelope that was never sent")
    return number, offset, length, serial, envelopes[key]


def checked_rank(rank: object, size: int) -> int:
    if not isinstance(rank, INTEGERS) or not 0 <= rank < size:
        raise ArgumentError(f"{rank!r} is not a rank; this job has 0 to {size - 1}")
    return int(rank)


def sendable(array: object) -> np.ndarray:
    """`array` in C order, copied only if it is not already."""
    return np.asarray(check_sendable(array), order="C")


def check_sendable(array: object) -> np.ndarray:
    if not isinstance(array, ARRAYS):
        raise ArgumentError(f"expected a NumPy array, not {type(array).__name__}")
    if hasattr(array, "mask"):
        raise ArgumentError("a masked array would lose its mask; send its data and its mask separately")
    if array.dtype.kind not in PLAIN_KINDS:
        raise ArgumentError(f"cannot send an array of {array.dtype}; use numbers, booleans, times or strings")
    return np.asarray(array)


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of an array that is in C order."""
    return array.reshape(-1).view(np.uint8).data


def pack_envelope(message: FlowMessage) -> bytes:
    return _envelope(message.tag, message.array.dtype.str, message.array.shape, message.label)


def allocate(envelope: bytes) -> FlowMessage:
    """The message that an envelope announces, with its array still to be filled."""
    tag, dtype, shape, label = _contents(envelope)
    return FlowMessage(tag, np.empty(shape, dtype), label)


@functools.lru_cache(KNOWN_ENVELOPES)
def _envelope(tag: int, type_name: str, shape: tuple[int, ...], label: str) -> bytes:
    fixed = ENVELOPE.pack(tag, type_name.encode(), len(shape))
    return fixed + struct.pack(f"!{len(shape)}Q", *shape) + label.encode()


@functools.lru_cache(KNOWN_ENVELOPES)
def _contents(envelope: bytes) -> tuple[int, np.dtype, tuple[int, ...], str]:
    tag, type_name, dimensions = ENVELOPE.unpack_from(envelope)
    dtype = np.dtype(type_name.rstrip(b"\0").decode())
    if dtype.kind not in PLAIN_KINDS:
        raise ValueError(f"an array of {dtype} cannot be received")
    shape = struct.unpack_from(f"!{dimensions}Q", envelope, ENVELOPE.size)
    return tag, dtype, shape, envelope[ENVELOPE.size + 8 * dimensions :].decode()
