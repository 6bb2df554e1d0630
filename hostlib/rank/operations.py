"""The calls that move arrays, which a job and its groups have alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from switchsum.hostlib.description import JobDescription
from switchsum.hostlib.errors import ArgumentError
from switchsum.hostlib.flows import Flows
from switchsum.hostlib.protocol.collectives import Collective
from switchsum.hostlib.protocol.messages import MAIN_STREAM
from switchsum.hostlib.rank import streams
from switchsum.hostlib.rank.arguments import CallMaker
from switchsum.hostlib.rank.driver import CallFuture, RankDriver


class Operations(ABC):
    """Leave the arrays of an `_async` call alone until its future is done.

    `label` names the type that an array stands in for, so that the ranks compare that instead.
    """

    flows: Flows
    _engine: RankDriver
    _maker: CallMaker
    _blocked: set[Collective]  # Those that a thread waits for.

    @property
    @abstractmethod
    def description(self) -> JobDescription: ...

    def allreduce(self, array: np.ndarray, op: str = "sum", precision: int | None = None) -> np.ndarray:
        """Replace `array` with the sum or mean of all ranks' arrays, and return it.

        `precision` is a float's width on the wire: 16, 32 or 64 bits. The default is 64 for float64 and for
        short arrays of over 63 ranks, else 32.
        """
        return self._call(self._maker.allreduce(array, op, precision, None, None))

    def allreduce_async(
        self,
        array: np.ndarray,
        op: str = "sum",
        precision: int | None = None,
        label: str | None = None,
        stream: str | None = None,
    ) -> CallFuture:
        """Start an `allreduce`. A stream's sums finish in order."""
        return self._start(self._maker.allreduce(array, op, precision, label, stream))

    def reduce_scatter(
        self,
        array: np.ndarray,
        op: str = "sum",
        precision: int | None = None,
        *,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Rank r gets part r of `np.array_split(the flat sum, size)`, in `out` or in a new array."""
        return self._call(self._maker.reduce_scatter(array, op, precision, out, None, None))

    def reduce_scatter_async(
        self,
        array: np.ndarray,
        op: str = "sum",
        precision: int | None = None,
        label: str | None = None,
        stream: str | None = None,
        *,
        out: np.ndarray | None = None,
    ) -> CallFuture:
        return self._start(self._maker.reduce_scatter(array, op, precision, out, label, stream))

    def reduce(
        self, array: np.ndarray, root: int = 0, op: str = "sum", precision: int | None = None
    ) -> np.ndarray:
        """Replace the root's `array` with the sum or mean. The others' are untouched. Returns `array`."""
        return self._call(self._maker.reduce(array, root, op, precision, None, None))

    def reduce_async(
        self,
        array: np.ndarray,
        root: int = 0,
        op: str = "sum",
        precision: int | None = None,
        label: str | None = None,
        stream: str | None = None,
    ) -> CallFuture:
        return self._start(self._maker.reduce(array, root, op, precision, label, stream))

    def allgather(self, array: np.ndarray, *, out: np.ndarray | None = None) -> np.ndarray:
        """All ranks' arrays end to end, in `out` or in a new flat array. Their lengths may differ."""
        return self._call(self._maker.allgather(array, out, None))

    def allgather_async(
        self, array: np.ndarray, stream: str | None = None, *, out: np.ndarray | None = None
    ) -> CallFuture:
        """Start an `allgather`. It runs beside any sum, and may finish before an earlier one."""
        return self._start(self._maker.allgather(array, out, stream))

    def broadcast(self, array: np.ndarray, root: int = 0) -> np.ndarray:
        """Replace `array` with the root's, and return it."""
        if not self.description.peer_words:
            return self.flows.broadcast(array, root)
        return self._call(self._maker.broadcast(array, root, None))

    def broadcast_async(self, array: np.ndarray, root: int = 0, stream: str | None = None) -> CallFuture:
        return self._start(self._maker.broadcast(array, root, stream))

    def barrier(self) -> None:
        """Return once every rank has called this, and this rank's earlier collectives are done."""
        self._call(Collective("barrier()", None, None, streams.current()))

    def send(self, array: np.ndarray, to: int, tag: int = 0) -> None:
        """Send an array to one rank, without waiting for its `recv`."""
        self.flows.send(array, to, tag)

    def recv(self, source: int | None = None, tag: int = 0, timeout: float | None = None) -> np.ndarray:
        """The next array with this tag from `source`, or from any rank."""
        return self.flows.recv(source, tag, timeout)

    def exchange(
        self, sends: Sequence[tuple[int, np.ndarray]] = (), sources: Sequence[int] = (), tag: int = 0
    ) -> list[np.ndarray]:
        """Post a batch of flows, which `split` plans together, and receive one array from each source."""
        return self.flows.exchange(sends, sources, tag)

    def alltoall(self, chunks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send `chunks[r]` to rank r, and return what each rank sent here."""
        return self.flows.alltoall(chunks)

    def _address(self, collective: Collective) -> None:
        """Say whose call it is."""
        if collective.stream == MAIN_STREAM:
            collective.caller = self._engine.caller()

    def _submit(self, collective: Collective) -> CallFuture:
        return self._engine.submit(collective)

    def _finish(self, collective: Collective) -> Any:
        return self._engine.call(collective)

    def _start(self, collective: Collective) -> CallFuture:
        self._address(collective)
        return self._submit(collective)

    def _call(self, collective: Collective) -> Any:
        if self._engine.in_callback:
            raise ArgumentError("a future's callback cannot wait for a collective; use allreduce_async there")
        self._address(collective)
        self._blocked.add(collective)
        try:
            if collective.memory and len(self._blocked) > 1:
                others = [(other.name, other.stream) for other in self._blocked - {collective}]
                collective.racing = (collective.name, collective.stream) in others
            return self._finish(collective)
        finally:
            self._blocked.remove(collective)
