"""Streams: collectives are matched across ranks in order within a stream, and streams are independent."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator

from switchsum.hostlib.errors import ArgumentError
from switchsum.hostlib.protocol.collectives import Caller
from switchsum.hostlib.protocol.messages import MAIN_STREAM

_current = contextvars.ContextVar("switchsum.stream", default=MAIN_STREAM)
_PROCESS = os.urandom(4).hex()
_INTERCHANGEABLE = ("MainThread", "switchsum", "ThreadPoolExecutor", "Dummy", "asyncio_")


@contextlib.contextmanager
def stream(name: str) -> Iterator[None]:
    """Put this thread's collectives on the named stream, so that other threads' may come in any order."""
    token = _current.set(checked(name))
    try:
        yield
    finally:
        _current.reset(token)


def current() -> str:
    return _current.get()


def checked(name: object) -> str:
    if not isinstance(name, str):
        raise ArgumentError(f"stream is {name!r}; expected a name")
    return name


def caller() -> Caller | None:
    """The calling thread, if this process has others with names that could be told apart across ranks."""
    others = [thread.name for thread in threading.enumerate() if not thread.name.startswith(_INTERCHANGEABLE)]
    if not others:
        return None
    return Caller(f"{_PROCESS}-{os.getpid()}", threading.current_thread().name, others)
