"""A user's array as a flat run of elements, whatever its shape, strides or byte order."""

from __future__ import annotations

import numpy as np

from switchsum.hostlib.errors import ArgumentError

TYPES = ("float16", "float32", "float64", "int32", "int64")
_NAMES = {np.dtype(name): name for name in TYPES}  # A dtype takes microseconds to work out its name.


class FlatArray:
    """Reads and writes ranges of an array in C order, never copying more than the range."""

    def __init__(self, array: object, call: str = "allreduce", written: bool = True) -> None:
        # Only a subclass can be masked, and the first use of `np.ma` imports it, which takes 20 ms.
        plain = type(array) is np.ndarray
        if not isinstance(array, np.ndarray) or (not plain and isinstance(array, np.ma.MaskedArray)):
            hint = "; for a tensor, use switchsum.hostlib.torch" if hasattr(array, "data_ptr") else ""
            verb = "works in place on" if written else "takes"
            raise ArgumentError(f"{call} {verb} a NumPy array, not a {type(array).__name__}{hint}")
        self.type = _NAMES.get(array.dtype) or array.dtype.name
        if self.type not in TYPES:
            raise ArgumentError(f"{call} cannot add {self.type}; it takes {', '.join(TYPES)}")
        if written:
            check_writable(array, call)
        self.array = np.asarray(array)
        self.size = array.size
        self._line = self.array.reshape(-1) if array.flags.c_contiguous or array.ndim < 2 else None

    def read(self, start: int, stop: int, dtype: type[np.generic]) -> np.ndarray:
        """A contiguous range in native byte order. It may be a view, so leave it unchanged."""
        part = self.array.flat[start:stop] if self._line is None else self._line[start:stop]
        return np.ascontiguousarray(part, dtype)

    def write(self, start: int, values: np.ndarray) -> None:
        if self._line is None:
            self.array.flat[start : start + values.size] = values
        else:
            self._line[start : start + values.size] = values

    def clear(self, start: int, stop: int) -> None:
        (self.array.flat if self._line is None else self._line)[start:stop] = 0

    def plain_address(self) -> int:
        """Where the values are, if they are float32 in one aligned run; or 0."""
        array = self.array
        plain = array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned
        return array.ctypes.data if plain else 0


def check_writable(array: np.ndarray, call: str) -> None:
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"{call} writes to a NumPy array, not a {type(array).__name__}")
    if not array.flags.c_contiguous and any(
        s == 0 and n > 1 for s, n in zip(array.strides, array.shape, strict=True)
    ):
        raise ArgumentError("the array is a broadcast view, whose elements share memory; pass a copy")
    if not array.flags.writeable:
        raise ArgumentError(f"the array is read-only, and {call} works in place; pass a copy")
