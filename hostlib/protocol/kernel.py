"""Loads the C beside this file, which the installer builds if it has a compiler. It is not needed."""

from __future__ import annotations

import ctypes
import importlib.util


def _load() -> ctypes.CDLL | None:
    found = importlib.util.find_spec("switchsum.hostlib._kernel")
    if found is None or found.origin is None:
        return None
    try:
        # PyDLL keeps the GIL. A call takes microseconds, and getting the GIL back may take milliseconds.
        library = ctypes.PyDLL(found.origin)
    except OSError:
        return None
    if not hasattr(library, "scan_each"):  # An editable install that was built from older sources.
        return None
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    chunk = (pointer, number, pointer, number, number, number, pointer, number)
    for function, arguments in (
        (library.scan, (pointer, number, number, number, pointer)),
        (library.scan_each, (pointer, number, number, pointer)),
        (library.encode, chunk),
        (library.decode, (*chunk, number, number)),
        (library.write_gradient, (pointer, number, pointer)),
        (library.receive, (number, pointer, pointer, number)),
    ):
        function.argtypes, function.restype = arguments, None
    library.land.argtypes = library.finish.argtypes = (pointer, pointer, number)
    library.finish.restype = number
    library.send_run.argtypes = (pointer, number, number, pointer, pointer, number)
    return library


def pointer_to(buffer: bytearray) -> object:
    return ctypes.byref(ctypes.c_char.from_buffer(buffer))


LIBRARY = _load()
UNLOCKED = ctypes.CDLL(LIBRARY._name) if LIBRARY else None  # For the call that waits: it gives up the GIL.
