"""What a training script calls."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from switchsum.hostlib.description import JOB_VARIABLE, JobDescription
from switchsum.hostlib.errors import ArgumentError, ClosedError, JobError, SwitchsumError
from switchsum.hostlib.flows import Flows
from switchsum.hostlib.flows.group import GroupFlows
from switchsum.hostlib.protocol.calls import CallNames
from switchsum.hostlib.protocol.collectives import Collective
from switchsum.hostlib.protocol.stalls import Phase, Wait
from switchsum.hostlib.rank import streams
from switchsum.hostlib.rank.arguments import CallMaker
from switchsum.hostlib.rank.driver import CallFuture, JobOptions, RankDriver, check_timeout
from switchsum.hostlib.rank.engine import Engine
from switchsum.hostlib.rank.operations import Operations
from switchsum.hostlib.rank.recorder import recorded
from switchsum.hostlib.records import JobStats
from switchsum.hostlib.watch import Watch

_open_jobs: set[Job] = set()


def connect(
    timeout: float = 600,
    *,
    congestion: str | None = None,
    job_file: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    on_stall: str | None = None,
) -> Job:
    """Join this process's tenant, and return once every rank has.

    `timeout` bounds each wait for live ranks, in seconds; a dead one is noticed at once. `job_file` and
    `rank` default to the variables SWITCHSUM_JOB and RANK, which `switchsum run` sets. After four seconds
    without progress a rank names the cause, in a warning or, with `on_stall="raise"`, in a `DeadlineError`.
    """
    on_stall = on_stall or os.environ.get("SWITCHSUM_ON_STALL") or "warn"
    JobOptions(timeout, congestion, on_stall)  # A wrong argument is named before any file is read.
    watch = Watch(Path(job_file or _variable(JOB_VARIABLE)).absolute())
    description = watch.current()
    size = len(description.ranks)
    if rank is None:
        if os.environ.get("WORLD_SIZE", str(size)) != str(size):
            raise JobError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {description.tenant} has {size} ranks"
            )
        text = _variable("RANK")
    else:
        text = str(rank)
    if not text.isdecimal() or int(text) >= size:
        raise JobError(f"the rank is {text!r}, but {description.tenant} has ranks 0 to {size - 1}")
    return recorded(Job(watch, int(text), timeout, congestion, on_stall))


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise JobError(f"{name} is not set; start this program with `switchsum run --workers N -- COMMAND`")
    return os.environ[name]


class Job(Operations):
    """One rank of a running tenant. Every rank must call the same collectives in the same order."""

    def __init__(
        self,
        watch: Watch,
        rank: int,
        timeout_s: float,
        congestion: str | None,
        on_stall: str = "warn",
        driver: Callable[[Watch, int, JobOptions], RankDriver] = Engine,
    ) -> None:
        self._watch = watch
        self.rank, self.size = rank, len(watch.current().ranks)
        self._engine = driver(watch, rank, JobOptions(timeout_s, congestion, on_stall))
        self.members: Sequence[int] = range(self.size)  # Its ranks, by their numbers in the whole job.
        self._maker = CallMaker(watch.current(), self.members, rank, whole=True)
        self._blocked, self._name, self._groups_made = set(), "", itertools.count()
        self.run = self._engine.run
        try:
            self.flows = Flows(self, self, self._engine.open_flows(self))
        except BaseException as error:
            self._engine.stop(repr(error))
            raise
        self._all_flows = self.flows
        _open_jobs.add(self)

    @property
    def description(self) -> JobDescription:
        return self._watch.current()

    @property
    def timeout_s(self) -> float:
        """The `timeout` of `connect`. It may be changed, say around a long evaluation."""
        return self._engine.timeout_s

    @timeout_s.setter
    def timeout_s(self, timeout: float) -> None:
        check_timeout(timeout)
        self._engine.timeout_s = timeout

    def now(self) -> float:
        """Seconds on the lab's clock, which is the same for all ranks of a lab."""
        return self._engine.now()

    def sleep(self, seconds: float) -> None:
        """Let time pass on the lab's clock: a model of computing."""
        if not isinstance(seconds, int | float | np.number) or not 0 <= float(seconds) < math.inf:
            raise ArgumentError(f"seconds is {seconds!r}; expected a finite number, 0 or more")
        self._engine.sleep(float(seconds))

    def spawn(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Run `function(*arguments)` beside the caller: in a thread, or on the virtual clock a coroutine."""
        return self._engine.spawn(functools.partial(function, *arguments))

    def group(self, ranks: Iterable[int], *, name: str | None = None) -> Job | None:
        """A job of these ranks, numbered in this order; None on the others. Every rank calls this.

        With a `name`, only the members need to. No two groups of the same ranks may have one name.
        """
        chosen = self._maker.group(ranks)
        if name is None:
            self._call(Collective(f"group({chosen})", None, None, streams.current()))
        own = f"#{next(self._groups_made)}" if name is None else f"={name}"
        return RankGroup(self, chosen, own) if self.rank in chosen else None

    def track(
        self,
        name: str,
        done: Callable[[], bool],
        payload_bytes: int = 0,
        ranks: Collection[int] | None = None,
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        """Tell the library of a call that something else carries, for its statistics and its warnings.

        `ranks` are those that the call needs. While `progress` changes, the call is not stalled.
        """
        needed = self.members if ranks is None else [self.members[rank] for rank in ranks]
        self._engine.track(
            Wait(name, Phase.ELSEWHERE, ranks=needed, done=done, measure=progress), payload_bytes
        )

    def count_host_bytes(self, payload_bytes: int) -> None:
        """Add to the payload that the hosts carried."""
        self._engine.count(payload_bytes)

    def stall_cause(self) -> str | None:
        """Why this rank's oldest call makes no progress, if that is so and the cause is known."""
        cause = self._engine.alarm.cause
        return cause.text if cause else None

    def stats(self) -> JobStats:
        """Why the job is as fast as it is: this rank's counters, and the latest of the server and leaves."""
        core = self._engine.core
        counters, (server, leaves) = core.report(), self._watch.reports()
        carried = {"switches": counters.pop("switch_bytes"), "hosts": counters.pop("host_bytes")}
        return JobStats(
            **counters,
            bytes=carried,
            collectives=core.collectives,
            round_trip_s=next(filter(None, (t.round_trip_s for t in core.timers)), 0.0),
            waited_s=core.waited_s,
            slowest_ranks=dict(core.slowest),
            flows=self.flows.stats(),
            server=server,
            leaves=leaves,
        )

    def check(self, peer: int | None = None) -> None:
        """Raise the error that ended the job, if any; with `peer`, also if no path leads to that rank."""
        self._engine.check()
        if peer is not None:
            ranks = self.description.ranks
            self._watch.check_paths([ranks[self.rank].leaf], ranks[peer].leaf)

    def fail(self, error: SwitchsumError) -> None:
        """End the job with `error`, from any thread and without waiting. Other ranks raise PeerError."""
        self._engine.fail(error)

    def close(self) -> None:
        """Finish what is in flight and leave the job."""
        self._leave(None)

    def __enter__(self) -> Job:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._leave(None if clean else f"{type(error).__name__}: {error}".rstrip(": "))

    def _leave(self, why: str | None) -> None:
        if self not in _open_jobs:
            return
        _open_jobs.discard(self)
        try:
            self.flows.close(graceful=why is None and self._engine.failure is None)
            self._engine.stop(why)
        except BaseException as error:
            self._engine.stop(repr(error))
            raise


class RankGroup(Job):
    """Some of a job's ranks. It shares that job's connection, slots, timeout, counters and fate."""

    def __init__(self, parent: Job, ranks: list[int], name: str) -> None:
        self._watch, self._engine, self.run = parent._watch, parent._engine, parent.run
        self.rank, self.size = ranks.index(parent.rank), len(ranks)
        self.members = [parent.members[rank] for rank in ranks]
        self._name = hashlib.sha256(repr((parent._name, name, ranks)).encode()).hexdigest()[:16]
        self._label = f"group {self.members}" if self.size <= 8 else f"a group of {self.size}"
        self._maker = CallMaker(self._watch.current(), self.members, self.rank, whole=False)
        self._blocked, self._groups_made, self._all_flows = set(), itertools.count(), parent._all_flows
        self._unfinished: set[Future[Any]] = set()
        self._names = CallNames(f"{self._name}:")  # Its own, since ranks differ in their other groups.
        self._closed = False
        self.flows = GroupFlows(self, self._all_flows, self.members, self._name)

    @property
    def description(self) -> JobDescription:
        whole = self._watch.current()
        return dataclasses.replace(whole, ranks=tuple(whole.ranks[rank] for rank in self.members))

    def check(self, peer: int | None = None) -> None:
        if self._closed:
            raise ClosedError(f"{self._label} is closed")
        super().check(peer)

    def _address(self, collective: Collective) -> None:
        super()._address(collective)
        collective.confine(self.members, self._name, self._label)

    def _submit(self, collective: Collective) -> CallFuture:
        self.check()
        future = self._engine.submit(collective, self._names)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def _finish(self, collective: Collective) -> Any:
        return self._submit(collective).result()

    def _leave(self, why: str | None) -> None:
        self._closed = True
        for future in list(self._unfinished) if why is None and not self._engine.in_callback else ():
            with contextlib.suppress(SwitchsumError):  # The future's holder gets that.
                future.result()


@atexit.register
def _close_at_exit() -> None:
    for job in list(_open_jobs):
        job._leave("it exited during a collective" if job._engine.core.busy else None)


def _abandon_in_child() -> None:
    while _open_jobs:
        job = _open_jobs.pop()
        job._engine.abandon()
        job.flows.abandon()


os.register_at_fork(after_in_child=_abandon_in_child)
