"""Broadcast, ring all-reduce and halving-doubling all-reduce, as rounds of messages.

In both all-reduces one rank finishes each element and the others copy it, so all end bit-identical.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from switchsum.hostlib.errors import ArgumentError, MismatchError
from switchsum.hostlib.flows.framing import FlowMessage, sendable

DIRECT_BROADCAST_BYTES = 64 << 10  # Below this, a second round costs more than the root's link saves.
HALVED_CHUNK_BYTES = 128 << 10  # Below this, twice the messages cost more CPU than they save waiting.
SLOW_PACKET_S = 0.001  # Where a hop takes this long, waiting costs more, and that limit is half as high.
MORE = "+"  # Ends the label of a chunk's first part.
CONFLICT = "!"  # Starts the label of a rank that knows the arguments to differ.
NOTHING = np.empty(0, np.uint8)

# Sends labelled arrays to ranks, and returns one message from each of the sources.
Round = Callable[[Sequence[tuple[int, np.ndarray]], Sequence[int], str], list[FlowMessage]]


def broadcast(run_round: Round, rank: int, size: int, array: np.ndarray, root: int) -> None:
    """The root deals a large array out and the others swap shares, so no link carries it more than once."""
    others = [peer for peer in range(size) if peer != root]
    if rank == root:
        content = sendable(array)
        if content.nbytes < DIRECT_BROADCAST_BYTES or size <= 2:
            form, shares = "whole", [content] * len(others)
        else:
            form, shares = "share", np.array_split(content.reshape(-1), len(others))
        run_round(list(zip(others, shares, strict=True)), [], f"{form}:{_describe(array)}")
        return

    _require_writable(array)
    (first,) = run_round([], [root], "")
    form, _, offered = first.label.partition(":")
    content = first.array
    if form == "share":  # Even a rank whose own array is wrong passes its share on.
        peers = [peer for peer in others if peer != rank]
        shares = [message.array for message in run_round([(peer, content) for peer in peers], peers, "")]
        shares.insert(others.index(rank), content)
        content = np.concatenate(shares)
    if offered != _describe(array):
        raise MismatchError(f"rank {root} broadcast {offered}, but rank {rank} passed {_describe(array)}")
    array[...] = content.reshape(array.shape)


class Reduction:
    """One all-reduce on one rank.

    Every message states its sender's arguments, or a difference that it has heard of. The first half
    of either algorithm brings word from all ranks to all and writes to no caller's array, so on a
    mismatch all ranks raise, with their arrays unchanged and no message left over.
    """

    def __init__(self, run_round: Round, rank: int, size: int, array: np.ndarray, op: str) -> None:
        self._flat = sendable(array).reshape(-1)
        _require_writable(array)
        if op not in ("sum", "mean"):
            raise ArgumentError(f"op is {op!r}; expected 'sum' or 'mean'")
        if array.dtype.kind not in ("fc" if op == "mean" else "iufc"):
            raise ArgumentError(f"cannot take the {op} of {array.dtype} arrays in place")
        self._run_round, self._rank, self._size, self._array, self._op = run_round, rank, size, array, op
        self._label = f"the {op} of {_describe(array)}"

    def ring(self, packet_s: float, stripe_bytes: int) -> None:
        """2(n - 1) steps, each of which passes an n-th of the array to the next rank.

        A long chunk goes as two parts, so that the link has one to send while the other crosses the fabric.
        Ranks pass on the parts that they get, even if they would cut their own chunks otherwise.
        `packet_s` is a full packet's time on the slowest link, and `stripe_bytes` fill one on each path.
        """
        rank, size = self._rank, self._size
        after, before = (rank + 1) % size, (rank - 1) % size
        chunks = np.array_split(self._flat, size)
        least_bytes = HALVED_CHUNK_BYTES // 2 if packet_s >= SLOW_PACKET_S else HALVED_CHUNK_BYTES
        part, more = chunks[rank], False
        if size > 1 and chunks[-1].nbytes >= least_bytes:
            cut = _near_half(part.nbytes, stripe_bytes) // part.itemsize
            self._swap_part(after, part[:cut], True, None)
            part = part[cut:]
        to: int | None = after
        for step in range(1, 2 * size - 1):
            rest = chunks[(rank - step) % size]
            while True:
                part, more = self._swap_part(to, part, more, before)
                own, rest = rest[: len(part)], rest[len(part) :]
                if step >= size:
                    own[...] = part
                elif step < size - 1:
                    part = self._add(part, own)
                elif not self._conflict:
                    self._finish(self._add(part, own), own)
                    part = own
                if step == (size - 1 if self._conflict else 2 * size - 2):
                    to = None  # What came has gone as far as it must.
                if not more:
                    break
            if to is None:
                self._raise_conflict()
        self._write_back()

    def halving_doubling(self) -> None:
        """2 log2(n) rounds. Ranks past the largest power of two hand their arrays to a partner."""
        core = 1 << (self._size.bit_length() - 1)
        if self._rank >= core:
            total = self._swap(self._rank - core, self._flat, self._rank - core)
            self._raise_conflict()
            self._flat[...] = total
        elif (extra := self._rank + core) < self._size:
            self._halve_and_double(core, self._add(self._swap(None, NOTHING, extra), self._flat))
            self._swap(extra, self._flat, None)
        else:
            self._halve_and_double(core, self._flat)
        self._raise_conflict()
        self._write_back()

    def _halve_and_double(self, core: int, partial: np.ndarray) -> None:
        own = self._flat
        steps = []
        for distance in (core >> shift for shift in range(1, core.bit_length())):
            partner, upper = self._rank ^ distance, bool(self._rank & distance)
            kept, given = _halves(partial, upper)
            partial = self._add(self._swap(partner, given, partner), kept)
            own, theirs = _halves(own, upper)
            steps.append((partner, own, theirs))
        if not self._conflict:
            self._finish(partial, own)
            for partner, own, theirs in reversed(steps):
                theirs[...] = self._swap(partner, own, partner)

    @property
    def _conflict(self) -> bool:
        return self._label.startswith(CONFLICT)

    def _swap(self, to: int | None, array: np.ndarray, source: int | None) -> np.ndarray:
        return self._swap_part(to, array, False, source)[0]

    def _swap_part(
        self, to: int | None, array: np.ndarray, more: bool, source: int | None
    ) -> tuple[np.ndarray, bool]:
        """Returns what came from `source`, and whether more of its chunk follows."""
        sends = [] if to is None else [(to, NOTHING if self._conflict else array)]
        sent_label = self._label + MORE if more else self._label
        if source is None:
            self._run_round(sends, [], sent_label)
            return NOTHING, False
        (message,) = self._run_round(sends, [source], sent_label)
        label = message.label.removesuffix(MORE)
        if label != self._label and not self._conflict:
            difference = f"rank {source} asked for {label}, and rank {self._rank} for {self._label}"
            self._label = label if label.startswith(CONFLICT) else CONFLICT + difference
        return message.array, label != message.label

    def _add(self, received: np.ndarray, own: np.ndarray) -> np.ndarray:
        if not self._conflict:
            with np.errstate(over="ignore", invalid="ignore"):  # One rank's warning could be an error.
                received += own
        return received

    def _finish(self, total: np.ndarray, target: np.ndarray) -> None:
        target[...] = total / self._size if self._op == "mean" else total

    def _raise_conflict(self) -> None:
        if self._conflict:
            raise MismatchError(self._label.removeprefix(CONFLICT))

    def _write_back(self) -> None:
        if not self._array.flags.c_contiguous:
            self._array[...] = self._flat.reshape(self._array.shape)


def _halves(array: np.ndarray, upper_first: bool) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = array[: len(array) // 2], array[len(array) // 2 :]
    return (upper, lower) if upper_first else (lower, upper)


def _near_half(size_bytes: int, stripe_bytes: int) -> int:
    """Whole stripes, if that is near enough. Any other cut adds a short packet to each path."""
    half = size_bytes // 2
    return round(half / stripe_bytes) * stripe_bytes if 0 < 3 * stripe_bytes <= 4 * half else half


def _describe(array: np.ndarray) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def _require_writable(array: np.ndarray) -> None:
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"expected a NumPy array, not {type(array).__name__}")
    if not array.flags.writeable:
        raise ArgumentError("the array is read-only, and the result is written in place; pass a copy")
