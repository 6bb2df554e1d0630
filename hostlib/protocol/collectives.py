"""Each kind of call: what a rank says when it opens, and what it does once the ranks have agreed."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from switchsum.hostlib.errors import MismatchError
from switchsum.hostlib.protocol import inline
from switchsum.hostlib.protocol.batches import Transfer
from switchsum.hostlib.protocol.codec import Codec
from switchsum.hostlib.protocol.exchanges import Copying, Exchange, Summing, Terms
from switchsum.hostlib.protocol.fragments import Sender
from switchsum.hostlib.protocol.messages import COPY, MAIN_STREAM, SUM, Message
from switchsum.hostlib.protocol.stalls import Phase, Wait

INLINE_BYTES = 8192  # Of all ranks together, for a copy that rides in the opening messages.


class Caller(NamedTuple):
    """Which thread made a call. The server refuses to match calls of threads that belong apart."""

    process: str
    thread: str
    named_threads: list[str]


class Collective:
    """An all-reduce that the server finishes. A barrier is one with no codec."""

    future: Any  # The driver's.
    caller: Caller | None = None
    racing = False  # Another thread was blocked in a like call, so their order is luck.
    work: Transfer | Exchange | None = None
    error: MismatchError | None = None
    members: Sequence[int] = ()  # A group's ranks, in its own order. None are named for the whole job.
    kind = SUM
    closing: int | None = None  # The server's number for it, until every rank has its results.

    def __init__(self, name: str, codec: Codec | None, result: Any, stream: str = MAIN_STREAM) -> None:
        self.name, self.codec, self.result, self.stream = name, codec, result, stream
        self.inline = codec is not None and 0 < codec.array.size <= inline.INLINE_VALUES
        self._scan = iter(()) if codec is None or self.inline else codec.scan()
        self.exponents: list[bytes] = []
        self.wait = Wait(name, Phase.OPENING, stream)
        self.memory = [codec.array.array] if codec else []  # What it reads or writes.
        self.payload_bytes = codec.array.array.nbytes if codec else 0

    def confine(self, members: Sequence[int], group: str, label: str) -> None:
        """Make this a call of a group, whose streams are its own."""
        self.members, self.name, self.stream = members, f"{self.name} of {label}", f"{group}:{self.stream}"
        self.wait = Wait(self.name, Phase.OPENING, self.stream, members)

    @property
    def answered(self) -> bool:
        return self.work is None or (isinstance(self.work, Transfer) and not self.work.unanswered)

    @property
    def over(self) -> bool:
        return self.closing is None and self.answered

    def scan_further(self) -> bool:
        """Find one more part's exponents. Returns whether all are known, so a short array takes one step."""
        if (part := next(self._scan, None)) is None:
            return True
        self.exponents.append(part)
        return self.codec is not None and len(self.exponents) * self.codec.scan_step >= self.codec.array.size

    def opening(self) -> tuple[Message, bytes]:
        if self.inline and self.codec:
            return {"inline": True}, inline.pack(self.codec)
        return {"values": bool(self.codec)}, b"".join(self.exponents)

    def begin(self, verdict: Message, data: bytes, sender: Sender) -> None:
        if self.codec and self.inline:
            inline.unpack(self.codec, data)
        elif self.codec:
            self.work = Transfer(self.codec, data)

    def finish(self) -> None:
        """Every rank has what it needs of this one."""
        self.work = self.closing = None


class OwnedSum(Collective):
    """A sum whose spans are finished by the ranks that own them. With `shared`, all ranks get all spans."""

    def __init__(
        self,
        name: str,
        codec: Codec,
        result: np.ndarray,
        stream: str,
        spans: Mapping[int, range],
        shared: bool,
    ) -> None:
        super().__init__(name, codec, result, stream)
        self._codec, self._spans, self._shared = codec, spans, shared
        self.memory.append(result)

    def opening(self) -> tuple[Message, bytes]:
        message, data = super().opening()
        return message if self.inline else {"exchange": SUM}, data

    def begin(self, verdict: Message, data: bytes, sender: Sender) -> None:
        if self.inline:
            inline.unpack(self._codec, data, None if self._shared else self._spans.get(sender.rank, range(0)))
        else:
            self.work = Summing(_terms(verdict, sender), self._codec, data, self._spans, self._shared)


class OwnedCopy(Collective):
    """All ranks' `own` bytes end to end, in `result`. Where that is None, it becomes a new flat array."""

    kind = COPY
    _staged: np.ndarray | None = None

    def __init__(
        self, name: str, own: np.ndarray, result: np.ndarray | None, stream: str, words: int, owners: int
    ) -> None:
        super().__init__(name, None, result, stream)
        self._own, self._words = own, words
        self.inline = own.nbytes <= INLINE_BYTES // owners
        self.memory = [own] if result is None else [own, result]

    def opening(self) -> tuple[Message, bytes]:
        room = None if self.result is None else self.result.nbytes
        return {
            "exchange": COPY,
            "length": self._own.nbytes,
            "room": room,
        }, self._own.tobytes() if self.inline else b""

    def begin(self, verdict: Message, data: bytes, sender: Sender) -> None:
        self.payload_bytes = sum(verdict["lengths"])
        if self.result is None:
            self.result = np.empty(self.payload_bytes // self._own.itemsize, self._own.dtype)
        whole = _bytes(self._open_result())
        if "first" not in verdict:
            self._fill(whole, np.frombuffer(data, np.uint8))
            self.finish()
            return
        terms = _terms(verdict, sender)
        edges = itertools.pairwise(itertools.accumulate(verdict["lengths"], initial=0))
        parts = {
            rank: whole[start:stop]
            for rank, (start, stop) in zip(terms.members, edges, strict=True)
            if start < stop
        }
        if sender.rank in parts:
            self._fill(parts[sender.rank], _bytes(np.ascontiguousarray(self._own)))
        self.work = Copying(terms, parts, self._words)

    def finish(self) -> None:
        super().finish()
        if self._staged is not None:
            self.result[...] = self._staged

    def _open_result(self) -> np.ndarray:
        """The result, or room for it in one run of memory."""
        if self.result.flags.c_contiguous:
            return self.result
        self._staged = np.empty(self.result.shape, self.result.dtype)
        return self._staged

    def _fill(self, part: np.ndarray, values: np.ndarray) -> None:
        part[:] = values


class Broadcast(OwnedCopy):
    """It returns `given`, of which `array` is the plain view. The root's may be read-only."""

    def __init__(
        self, name: str, given: object, array: np.ndarray, is_root: bool, stream: str, words: int
    ) -> None:
        super().__init__(name, array if is_root else np.empty(0, array.dtype), array, stream, words, 1)
        self._given, self._is_root = given, is_root

    def finish(self) -> None:
        super().finish()
        self.result = self._given

    def _open_result(self) -> np.ndarray:
        return np.ascontiguousarray(self.result) if self._is_root else super()._open_result()

    def _fill(self, part: np.ndarray, values: np.ndarray) -> None:
        if not self._is_root:
            super()._fill(part, values)


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _terms(verdict: Message, sender: Sender) -> Terms:
    return Terms(sender, verdict["members"], verdict["first"], verdict["channel"], verdict["stripe"])
