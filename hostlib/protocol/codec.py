"""Turns an array into lanes that add without carrying, and the sum of all ranks' lanes back again.

A block is the elements of one full fragment. For n ranks, L-bit lanes and a block whose magnitudes are
all below 2^e, let p = L - 1 - bit_length(n). A lane is rint(x * 2^(p-e)) + 2^p, so n of them stay below 2^L.
In a short array each value has an e of its own, so that its neighbours cannot coarsen it.
In a long one, a block that is zero on every rank is not sent.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from switchsum.hostlib.description import WORD_BYTES
from switchsum.hostlib.errors import ArgumentError
from switchsum.hostlib.protocol import kernel, wire
from switchsum.hostlib.protocol.arrays import TYPES, FlatArray

OPERATIONS = ("sum", "mean")
PRECISIONS = (16, 32, 64)

EXPONENT = np.dtype(">i2")
ALL_ZERO = -32768  # The lowest, so that one rank's zeros never coarsen the others' values.
AS_FLOATS = 32767  # The highest, so that one rank's NaN sends the block to the server for all.
MAX_BLOCKS = 1 << 24

SHORT_VALUES = 4096  # Up to here, each value has its own exponent.
NEGATIVE_ZERO, POSITIVE_ZERO = ALL_ZERO, ALL_ZERO + 1  # A short array's sum is -0.0 if every term is.
NARROW_RANKS = 63  # With more, 32-bit lanes would round float32 more coarsely than float addition does.

CHUNK_FRAGMENTS = 64  # Enough to hide NumPy's cost a call, and few enough to stay in the cache.
SCAN_ELEMENTS, KERNEL_SCAN_ELEMENTS = 1 << 18, 1 << 21  # Under a millisecond between looks at the sockets.

_WORK_TYPES = {name: np.dtype(name.replace("16", "32")) for name in TYPES}
_LIMITS = {name: np.finfo(name) for name in TYPES if name.startswith("float")}
# Searching bytes for these is much quicker than NumPy. A match across two exponents only costs a closer look.
_ZERO_BYTES, _FLOATS_BYTES = (each.to_bytes(2, signed=True) for each in (ALL_ZERO, AS_FLOATS))
_LANE_TYPES = {bits: (np.dtype(f"u{bits // 8}"), np.dtype(f"i{bits // 8}")) for bits in PRECISIONS}


class Chunk(NamedTuple):
    """Consecutive fragments of one size, encoded and decoded together."""

    start: int
    stop: int
    fragments: int
    words: int
    mode: int
    exponents: np.ndarray | None  # A row of one for each fragment. In a short array, its values' own.
    scattered: Sequence[int] = ()  # Where each fragment starts, if blocks of zeros lie between them.


class Codec:
    """One array's encoding. Payloads are uint8 matrices with one row a fragment."""

    _agreed: np.ndarray  # The exponents last given to `chunks`. C reads a short array's from here.

    def __init__(self, array: FlatArray, ranks: int, words: int, op: str, precision: int | None) -> None:
        if op not in OPERATIONS:
            raise ArgumentError(f"op is {op!r}; expected 'sum' or 'mean'")
        if precision not in (None, *PRECISIONS):
            raise ArgumentError(f"precision is {precision!r}; expected 16, 32 or 64")
        self._integer = array.type.startswith("int")
        if self._integer and op == "mean":
            raise ArgumentError(f"the mean of {array.type} values does not fit the array; use op='sum'")
        if self._integer and precision is not None:
            raise ArgumentError(f"precision applies to floats; {array.type} is always summed exactly")
        self.array, self.op = array, op
        self._ranks, self._words = ranks, words
        self.short = array.size <= SHORT_VALUES
        self._work: type[np.generic] = _WORK_TYPES[array.type].type
        self._work_bytes = _WORK_TYPES[array.type].itemsize
        crowded = self.short and ranks > NARROW_RANKS and array.type == "float32"
        self.precision = int(precision or (32 if self._work is np.float32 and not crowded else 64))
        # An integer is cut into 32-bit limbs, each in a 64-bit lane.
        self._element_bytes = 2 * self._work_bytes if self._integer else self.precision // 8
        self._block = words * WORD_BYTES // self._element_bytes
        self._fraction_bits = self.precision - 1 - ranks.bit_length()
        self._lane, self._signed = _LANE_TYPES[self.precision]
        self.address = 0 if self.precision > 32 else array.plain_address()
        self._kernel = kernel.LIBRARY if self.address else None
        self.direct = bool(self._kernel)  # Whether C can code a fragment where its values lie.
        self.scan_step = (
            (KERNEL_SCAN_ELEMENTS if self._kernel else SCAN_ELEMENTS) // self._block * self._block
        )
        self._divisor = ranks if op == "mean" else 1
        self._output, self._output_start, self.output_address = array, 0, self.address
        if array.size > MAX_BLOCKS * self._block:
            raise ArgumentError(
                f"the array has {array.size} elements; the limit is {MAX_BLOCKS * self._block}"
            )

    @property
    def arithmetic(self) -> dict[str, int]:
        """What C needs for each fragment, beside its exponent."""
        bits = {"lane_bits": self.precision, "fraction_bits": self._fraction_bits}
        return {"ranks": self._ranks, "divisor": self._divisor, **bits}

    @property
    def exponents_address(self) -> int:
        return self._agreed.ctypes.data

    def redirect(self, output: FlatArray, start: int) -> None:
        """Leave the array alone, and write the sum's elements from `start` on to `output`."""
        self._output, self._output_start = output, start
        self.output_address = output.plain_address() - 4 * start  # Where the sum's first element would be.
        self.direct &= bool(output.plain_address())

    def write(self, start: int, values: np.ndarray) -> None:
        if values.size:  # A rank that owns nothing may have passed a read-only array.
            self._output.write(start - self._output_start, values)

    def scan(self) -> Iterator[bytes]:
        """This rank's exponent for each block, or each value of a short array, a part at a time."""
        if self._integer and self.short:
            return
        for start in range(0, self.array.size, self.scan_step):
            yield self._exponents(start, min(start + self.scan_step, self.array.size))

    def _exponents(self, start: int, stop: int) -> bytes:
        if self._integer:
            values = self.array.read(start, stop, self._work)
            bits = np.bitwise_or.reduceat(values, np.arange(0, values.size, self._block))
            return np.where(bits, 0, ALL_ZERO).astype(EXPONENT).tobytes()
        limits = _LIMITS[self.array.type]
        # A coarse lane could round the very largest floats up to infinity.
        highest = limits.maxexp - (self._fraction_bits <= limits.nmant)
        if self._kernel and self.short:
            found = bytearray(EXPONENT.itemsize * (stop - start))
            self._kernel.scan_each(self.address + 4 * start, stop - start, highest, kernel.pointer_to(found))
            return bytes(found)
        if self._kernel:
            found = bytearray(EXPONENT.itemsize * -((start - stop) // self._block))
            first = self.address + 4 * start
            self._kernel.scan(first, stop - start, self._block, highest, kernel.pointer_to(found))
            return bytes(found)
        values = self.array.read(start, stop, self._work) if self.short else self._largest(start, stop)
        with np.errstate(invalid="ignore"):
            exponents = np.frexp(values)[1]
            exponents[(exponents > highest) | ~np.isfinite(values)] = AS_FLOATS
            exponents[values == 0] = POSITIVE_ZERO if self.short else ALL_ZERO
            if self.short:
                exponents[(values == 0) & np.signbit(values)] = NEGATIVE_ZERO
        return exponents.astype(EXPONENT).tobytes()

    def _largest(self, start: int, stop: int) -> np.ndarray:
        """Each block's largest magnitude. Without their sign, floats order as their bits do, NaN on top."""
        values = self.array.read(start, stop, self._work)
        bits = values.view(f"i{self._work_bytes}") & ((1 << 8 * self._work_bytes - 1) - 1)
        return np.maximum.reduceat(bits, np.arange(0, bits.size, self._block)).view(self._work)

    def chunks(
        self, agreed: bytes, span: range | None = None, most: int = CHUNK_FRAGMENTS
    ) -> Iterator[Chunk]:
        """Cut the array or a span of it into chunks, given the maximum of what the ranks scanned.

        Blocks are the whole array's, so a value's sum has the same bits whichever span it is in.
        """
        start, stop = (0, self.array.size) if span is None else (span.start, span.stop)
        aligned = min(stop, start + -start % self._block)
        alike = not (self._integer or (_ZERO_BYTES in agreed and not self.short) or _FLOATS_BYTES in agreed)
        exponents = self._agreed = np.frombuffer(agreed, EXPONENT)
        for first, last in ((start, aligned), (aligned, stop)):
            if first < last and alike:
                own = self._exponents_of(exponents, first, last)
                yield from self._cut(range(first, last), self._element_bytes, wire.LANES, own, most)
            elif first < last:
                yield from self._chunks(exponents, first, last, most)

    def skip_zeros(self, agreed: bytes, span: range | None = None) -> int:
        """Write the sum of the blocks that `chunks` leaves out, and count their elements."""
        start, stop = (0, self.array.size) if span is None else (span.start, span.stop)
        if self.short or _ZERO_BYTES not in agreed:
            return 0
        zero = np.frombuffer(agreed, EXPONENT) == ALL_ZERO
        edges = np.flatnonzero(np.diff(zero, prepend=False, append=False)) * self._block
        runs = [run for run in edges.clip(start, stop).reshape(-1, 2).tolist() if run[0] < run[1]]
        for first, last in runs:
            self._output.clear(first - self._output_start, last - self._output_start)
        return sum(last - first for first, last in runs)

    def _chunks(self, agreed: np.ndarray, start: int, stop: int, most: int) -> Iterator[Chunk]:
        """The elements begin at a block's start, or lie within one block."""
        block = self._block
        begin, end = start // block, -(-stop // block)
        if not self.short:
            largest = agreed[begin:end]
        elif self._integer:
            largest = np.zeros(end - begin, np.int32)
        else:
            largest = _padded(agreed[begin * block : end * block], (end - begin, block)).max(axis=1)
        as_floats = largest == AS_FLOATS
        edges = np.flatnonzero(as_floats[1:] != as_floats[:-1]) + 1
        for first, last in pairwise([0, *edges.tolist(), end - begin]):
            span = range(start + first * block, min(start + last * block, stop))
            own = None if self._integer else self._exponents_of(agreed, span.start, span.stop)
            if as_floats[first]:
                form = (f">f{self._work_bytes}", self.op)
                mode = next(mode for mode, known in wire.FLOAT_MODES.items() if known == form)
                yield from self._cut(span, self._work_bytes, mode, None, min(most, CHUNK_FRAGMENTS))
            elif self.short or (live := largest[first:last] != ALL_ZERO).all():
                yield from self._cut(span, self._element_bytes, wire.LANES, own, most)
            else:
                yield from self._cut_sparse(span, live, own, most)

    def _exponents_of(self, agreed: np.ndarray, start: int, stop: int) -> np.ndarray:
        if self.short:
            return agreed[start:stop]
        return agreed[start // self._block : -(-stop // self._block), None].astype(np.int32)

    def _cut(
        self, span: range, element_bytes: int, mode: int, exponents: np.ndarray | None, most: int
    ) -> Iterator[Chunk]:
        each = self._words * WORD_BYTES // element_bytes
        start, stop, done = span.start, span.stop, 0
        while start < stop:
            fragments = min(most, (stop - start) // each)
            if fragments:
                end, words = start + fragments * each, self._words
            else:
                end, words, fragments = stop, -(-(stop - start) * element_bytes // WORD_BYTES), 1
            count = end - start if self.short else fragments
            part = None if exponents is None else exponents[done : done + count]
            yield Chunk(start, end, fragments, words, mode, part)
            start, done = end, done + count

    def _cut_sparse(
        self, span: range, live: np.ndarray, exponents: np.ndarray | None, most: int
    ) -> Iterator[Chunk]:
        block, whole = self._block, len(span) // self._block
        kept = np.flatnonzero(live[:whole])
        for at in range(0, len(kept), most):
            some = kept[at : at + most]
            starts, own = (span.start + some * block).tolist(), None if exponents is None else exponents[some]
            yield Chunk(
                starts[0], starts[0] + len(some) * block, len(some), self._words, wire.LANES, own, starts
            )
        if live[whole:].any():
            own = None if exponents is None else exponents[whole:]
            yield from self._cut(span[whole * block :], self._element_bytes, wire.LANES, own, most)

    def _read(self, chunk: Chunk) -> np.ndarray:
        if not chunk.scattered:
            return self.array.read(chunk.start, chunk.stop, self._work)
        return np.concatenate([self.array.read(at, at + self._block, self._work) for at in chunk.scattered])

    def _write(self, chunk: Chunk, values: np.ndarray) -> None:
        if not chunk.scattered:
            self.write(chunk.start, values.reshape(-1)[: chunk.stop - chunk.start])
            return
        for at, block in zip(chunk.scattered, values.reshape(chunk.fragments, -1), strict=True):
            self.write(at, block)

    def encode(self, chunk: Chunk, payloads: np.ndarray) -> None:
        values = self._read(chunk)
        if self._kernel and chunk.exponents is not None and not self.short:
            self._kernel.encode(values.ctypes.data, *self._kernel_arguments(chunk, payloads, chunk.exponents))
            return
        if chunk.mode != wire.LANES:
            target = payloads.view(wire.FLOAT_MODES[chunk.mode][0])
            target[...] = _padded(values, target.shape)
            return
        target = payloads.view(self._lane.newbyteorder(">"))
        if chunk.exponents is None:
            target[...] = _padded(
                values.astype(f"<i{self._work_bytes}", copy=False).view("<u4"), target.shape
            )
            return
        with np.errstate(all="ignore"):
            shifts = self._fraction_bits - self._rows(chunk.exponents, target.shape)
            scaled = _times_two_to(_padded(values, target.shape), shifts)
            lanes = self._round(scaled).view(self._lane)
        lanes += self._lane.type(1 << self._fraction_bits)
        target[...] = lanes

    def _rows(self, exponents: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return _padded(exponents.astype(np.int32), shape) if self.short else exponents

    def _round(self, scaled: np.ndarray) -> np.ndarray:
        """To nearest, except that a pair rounds to odd, which makes its sum the correctly rounded one."""
        if self.short and self._ranks == 2 and self.precision >= 8 * self._work_bytes:
            below = np.floor(scaled)
            return below.astype(self._signed) | (below != scaled)
        return np.rint(scaled, out=scaled).astype(self._signed)

    def decode(self, chunk: Chunk, payloads: np.ndarray) -> None:
        if self._kernel and chunk.exponents is not None and not self.short:
            arguments = (
                *self._kernel_arguments(chunk, payloads, chunk.exponents),
                self._ranks,
                self._divisor,
            )
            if self.direct and not chunk.scattered:
                self._kernel.decode(self.output_address + 4 * chunk.start, *arguments)
            else:
                values = np.empty(chunk.stop - chunk.start, np.float32)
                self._kernel.decode(values.ctypes.data, *arguments)
                self._write(chunk, values)
            return
        with np.errstate(all="ignore"):  # A sum may well overflow to infinity, as NumPy's would.
            if chunk.mode != wire.LANES:
                values = payloads.view(wire.FLOAT_MODES[chunk.mode][0])
            else:
                lanes = payloads.view(self._lane.newbyteorder(">")).astype(self._lane)
                if chunk.exponents is None:
                    values = self._join_limbs(lanes)
                else:
                    values = self._scale(lanes, exponents := self._rows(chunk.exponents, lanes.shape))
                    if self.short:
                        values[exponents == NEGATIVE_ZERO] = -0.0
            self._write(chunk, values)

    def _kernel_arguments(self, chunk: Chunk, payloads: np.ndarray, exponents: np.ndarray) -> tuple[int, ...]:
        rows = (payloads.ctypes.data, payloads.strides[0], payloads.shape[1] // self._element_bytes)
        return (chunk.stop - chunk.start, *rows, self.precision, exponents.ctypes.data, self._fraction_bits)

    def _join_limbs(self, lanes: np.ndarray) -> np.ndarray:
        """Sums wrap around, as NumPy's do."""
        if self._work_bytes == 4:
            return lanes.astype(np.uint32).view(np.int32)
        return (lanes[:, 0::2] + (lanes[:, 1::2] << np.uint64(32))).view(np.int64)

    def _scale(self, lanes: np.ndarray, exponents: np.ndarray) -> np.ndarray:
        lanes -= self._lane.type(self._ranks << self._fraction_bits)
        sums, shifts = lanes.view(self._signed), exponents - self._fraction_bits
        if self.op == "sum":
            return _times_two_to(sums.astype(self._work), shifts)
        if self._ranks.bit_count() == 1:
            return _times_two_to(sums.astype(self._work), shifts - (self._ranks.bit_length() - 1))
        if self.precision == 64 and self._work is np.float64:  # Rounded first, a sum could cost 1.5 ulps.
            rest = np.fmod(sums, self._ranks)
            return _times_two_to((sums - rest) // self._ranks + rest / self._ranks, shifts)
        return _times_two_to(sums / np.float64(self._ranks), shifts)


def _padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    missing = shape[0] * shape[1] - values.size
    if missing:
        values = np.concatenate([values, np.zeros(missing, values.dtype)])
    return values.reshape(shape)


def _times_two_to(rows: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Scale exactly. A product is much faster than ldexp, where a row has one factor that a float holds."""
    if shifts.shape[1] > 1 or np.abs(shifts).max() > 126:
        return np.ldexp(rows, shifts)
    return rows * np.ldexp(rows.dtype.type(1), shifts)
