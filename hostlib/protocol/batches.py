"""Cuts a rank's transfers into batches of fragments, each with its place in memory."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from switchsum.hostlib.description import MAX_WORDS, WORD_BYTES
from switchsum.hostlib.protocol import wire
from switchsum.hostlib.protocol.codec import CHUNK_FRAGMENTS, Chunk, Codec
from switchsum.hostlib.protocol.fragments import FragmentPlace, Sender

Ending = Callable[[], object]


class Transfer:
    """One array on its way through the fabric."""

    def __init__(self, codec: Codec, exponents: bytes) -> None:
        self.codec, self.exponents = codec, exponents
        self.unanswered = codec.array.size - codec.skip_zeros(exponents)  # In elements.

    def count_answered(self, chunk: Chunk) -> None:
        self.unanswered -= chunk.stop - chunk.start


class Batch:
    """Fragments numbered from `first` up to `stop`. Its endings run once all are answered."""

    def __init__(self, first: int, places: np.ndarray, endings: Sequence[Ending] = ()) -> None:
        self.first, self.stop, self.unanswered = first, first + len(places), len(places)
        self.places, self._endings = places, endings

    def count_answers(self, count: int) -> None:
        self.unanswered -= count
        for ending in () if self.unanswered else self._endings:
            ending()


class BatchSource(Protocol):
    def next_batch(self, first: int) -> Batch | None: ...


class Placer:
    """Gives a chunk's fragments their places: in the array itself where C can code them, or else in a buffer.

    There NumPy encodes the whole chunk, each result overwrites its gradient, and an ending decodes them all.
    """

    def __init__(self) -> None:
        self._spare: list[np.ndarray] = []

    def place(self, codec: Codec, chunk: Chunk, wanted: bool = True) -> tuple[np.ndarray, list[Ending]]:
        """`wanted` says whether this rank gets the sums."""
        if codec.direct and chunk.exponents is not None:
            return _in_array(codec, chunk, chunk.exponents, wanted), []
        buffer = (
            self._spare.pop() if self._spare else np.empty(CHUNK_FRAGMENTS * MAX_WORDS * WORD_BYTES, "u1")
        )
        places, payloads = in_buffer(codec, chunk, buffer, wanted)
        endings: list[Ending] = [functools.partial(codec.decode, chunk, payloads)] if wanted else []
        return places, [*endings, functools.partial(self._spare.append, buffer)]


def in_buffer(codec: Codec, chunk: Chunk, buffer: np.ndarray, wanted: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the places, and the payloads with one row a fragment."""
    width = chunk.words * WORD_BYTES
    payloads = buffer[: chunk.fragments * width].reshape(-1, width)
    codec.encode(chunk, payloads)
    places = FragmentPlace(length=width, words=chunk.words, mode=chunk.mode).times(chunk.fragments)
    start = buffer.ctypes.data
    places["source"] = np.arange(start, start + payloads.size, width)
    if wanted:
        places["target"] = places["source"]
    return places, payloads


def _in_array(codec: Codec, chunk: Chunk, exponents: np.ndarray, wanted: bool) -> np.ndarray:
    length = 4 * (chunk.stop - chunk.start) // chunk.fragments
    places = FragmentPlace(length=length, words=chunk.words, **codec.arithmetic).times(chunk.fragments)
    offsets = (
        4 * np.array(chunk.scattered)
        if chunk.scattered
        else np.arange(4 * chunk.start, 4 * chunk.stop, length)
    )
    places["source"] = offsets + codec.address
    if codec.short:
        places["each"] = offsets // 2 + codec.exponents_address
    else:
        places["exponent"] = exponents[:, 0]
    if wanted:
        places["target"] = offsets + codec.output_address
    return places


class Batches:
    """The queue of the transfers that the server finishes."""

    def __init__(self, sender: Sender, ring: int) -> None:
        self._sender, self._ring, self._placer = sender, ring, Placer()
        self.transfers: deque[Transfer] = deque()
        self._chunks: Iterator[Chunk] | None = None  # Of the first transfer.
        self._previous: Callable[[], Transfer | None] = lambda: None  # It must not keep a user's array alive.
        self.keeps_results = False  # The last ring of them, for a server that has not seen them.
        self._kept: deque[tuple[int, Chunk, np.ndarray]] = deque()

    def submit(self, transfer: Transfer) -> None:
        self.transfers.append(transfer)

    @property
    def idle(self) -> bool:
        return not any(transfer.unanswered for transfer in self.transfers)

    @property
    def ending(self) -> bool:
        """Whether a transfer that is all sent still awaits results."""
        return bool((previous := self._previous()) and previous.unanswered)

    def next_batch(self, first: int) -> Batch | None:
        while self.transfers:
            transfer = self.transfers[0]
            if self._chunks is None:
                direct = transfer.codec.direct and not self.keeps_results
                most = min(self._ring, wire.RING) if direct else CHUNK_FRAGMENTS
                self._chunks = transfer.codec.chunks(transfer.exponents, most=most)
            if chunk := next(self._chunks, None):
                if self.keeps_results:
                    places, endings = self._keep(transfer.codec, chunk, first)
                else:
                    places, endings = self._placer.place(transfer.codec, chunk)
                places["turn"] = np.arange(first, first + len(places))
                return Batch(first, places, [*endings, functools.partial(transfer.count_answered, chunk)])
            self._previous = weakref.ref(self.transfers.popleft())
            self._chunks = None
        return None

    def kept(self, fragment: int) -> bytes:
        for first, chunk, payloads in self._kept:
            if 0 <= fragment - first < len(payloads):
                return (
                    self._sender.header(chunk.words, chunk.mode, fragment)
                    + payloads[fragment - first].tobytes()
                )
        return b""

    def _keep(self, codec: Codec, chunk: Chunk, first: int) -> tuple[np.ndarray, list[Ending]]:
        buffer = np.empty(chunk.fragments * chunk.words * WORD_BYTES, np.uint8)
        places, payloads = in_buffer(codec, chunk, buffer, wanted=True)
        self._kept.append((first, chunk, payloads))
        while self._kept[0][0] + len(self._kept[0][2]) + self._ring < first:
            self._kept.popleft()
        return places, [functools.partial(codec.decode, chunk, payloads)]
