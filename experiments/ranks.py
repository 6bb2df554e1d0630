"""The rank pool: calls a function on each rank of a tenant, and brings back what each returned.

Run as a program, this module is one of the pool's processes. It imports the lab only in the caller.
"""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from switchsum import hostlib
from switchsum.experiments.modules import import_once, user_source
from switchsum.experiments.pickling import dump_call, dumps
from switchsum.hostlib.description import JOB_VARIABLE, JobDescription

if TYPE_CHECKING:
    from switchsum.lab import Lab, Run

DEFAULT_TIMEOUT_S = 600.0
_POLL_S = 0.05


class _RankProcess(NamedTuple):
    run: Run
    place: int  # In the run.
    folder: Path  # Holds the files `call` and `result`, and the pipe `wake`.
    wake: int  # A byte written here starts the call.


class RankPool:
    """A process on each host, which acts as a rank of whichever tenant it is told. Use it in a `with`.

    Processes and their jobs stay open between calls, since starting them takes longer than a short
    measurement. With `once`, they end after one call.
    """

    def __init__(
        self,
        lab: Lab,
        *,
        connect: bool | Mapping[str, Any] = True,
        env: Mapping[str, object] | None = None,
        on_line: Callable[[int, str], None] | None = None,
        once: bool = False,
    ) -> None:
        self._lab, self._env, self._on_line, self._once = lab, env or {}, on_line, once
        self._connect = {} if connect is True else None if connect is False else dict(connect)
        self._cleanup = ExitStack()
        self._processes: dict[str, _RankProcess] = {}
        self._called: dict[str, int] = {}  # The latest call's hosts, and the rank of each.
        self._idle = True
        self._unfinished_lines: dict[str, bytes] = defaultdict(bytes)

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def run(self) -> Run:
        """The processes that were started with the latest call's first rank: for `pids` and `wait_for`."""
        return self._processes[next(iter(self._called))].run

    def call(self, tenants: Sequence[str], function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`function(job, *arguments)` on all ranks of `tenants`, which share no host; results in order."""
        self.start(tenants, function, *arguments)
        return self.results()

    def start(
        self,
        tenants: Sequence[str],
        function: Callable[..., Any],
        *arguments: Any,
        per_rank: Sequence[Any] | None = None,
    ) -> None:
        from switchsum.lab.client.ranks import rank_variables

        shared = dump_call(function, arguments)
        setting = (
            [os.path.abspath(entry) for entry in sys.path],
            user_source(function),
            self._connect,
            self._once,
        )
        files = {tenant: self._lab.job_file(tenant) for tenant in tenants}
        jobs = {tenant: JobDescription.load(file) for tenant, file in files.items()}
        places = [(tenant, rank, end.host) for tenant in jobs for rank, end in enumerate(jobs[tenant].ranks)]
        if len({host for *_, host in places}) < len(places):
            raise ValueError(f"{', '.join(tenants)} share a host, so one call cannot serve them all")
        if per_rank is not None and len(per_rank) != len(places):
            names = ", ".join(tenants)
            raise ValueError(f"per_rank has {len(per_rank)} entries, and {names} has {len(places)} ranks")
        self._called = {host: rank for _, rank, host in places}
        # An abandoned or failed call ends the processes, or its results would pass for this one's.
        if not self._idle or not self._called.keys() <= self._processes.keys():
            self._cleanup.close()
            self._processes.clear()
            for tenant, job in jobs.items():
                self._launch(tenant, [end.host for end in job.ranks])
        self._idle = False
        for index, (tenant, rank, host) in enumerate(places):
            variables = rank_variables(jobs[tenant], files[tenant], rank)
            variables = {name: value for name, value in variables.items() if name not in self._env}
            own = dumps(() if per_rank is None else (per_rank[index],))
            process = self._processes[host]
            (process.folder / "result").unlink(missing_ok=True)
            (process.folder / "call").write_bytes(pickle.dumps((variables, *setting, shared, own)))
        for host in self._called:  # Only now, or the first ranks would compete with the writing.
            os.write(self._processes[host].wake, b"!")

    def done(self) -> bool:
        """Whether `results` would not wait."""
        called = [self._processes[host] for host in self._called]
        return all((p.folder / "result").exists() or p.run.ranks[p.place].poll() is not None for p in called)

    def results(self, timeout: float = DEFAULT_TIMEOUT_S) -> list[Any]:
        """Each rank's return value, in rank order. If one failed, LabError holds its traceback."""
        from switchsum.lab import LabError, LabTimeoutError

        deadline = time.monotonic() + timeout
        results = []
        for host, rank in self._called.items():
            run, index, folder, _ = self._processes[host]
            if self._once:
                run.wait(timeout).check()
            while not (folder / "result").exists():
                if run.ranks[index].ended_within(_POLL_S):
                    run.stop().check()
                    raise LabError(f"rank {rank} exited before its function returned")
                if time.monotonic() > deadline:
                    raise LabTimeoutError(f"rank {rank} on {host} gave no result within {timeout:g} s")
            results.append(pickle.loads((folder / "result").read_bytes()))
        self._idle = not self._once
        return results

    def _launch(self, tenant: str, hosts: Sequence[str]) -> None:
        root = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="switchsum-ranks-")))
        pipes = []
        for index in range(len(hosts)):
            (root / str(index)).mkdir()
            os.mkfifo(root / str(index) / "wake")
            pipes.append(os.open(root / str(index) / "wake", os.O_RDWR))  # So that opening does not wait.
            self._cleanup.callback(os.close, pipes[-1])
        command = [sys.executable, "-P", "-m", "switchsum.experiments.ranks", root]
        listener = partial(self._hear, hosts) if self._on_line else None
        run = self._cleanup.enter_context(self._lab.start(tenant, command, env=self._env, listener=listener))
        for index, host in enumerate(hosts):
            self._processes[host] = _RankProcess(run, index, root / str(index), pipes[index])

    def _hear(self, hosts: Sequence[str], index: int, stream: int, data: bytes) -> None:
        if stream == 1 and self._on_line:
            host = hosts[index]
            *lines, self._unfinished_lines[host] = (self._unfinished_lines[host] + data).split(b"\n")
            for line in lines:
                self._on_line(self._called.get(host, index), line.decode(errors="replace"))


def rank_pool(lab: Lab, **options: Any) -> RankPool:
    """The pool that suits `lab`. Everything that calls a function on ranks gets its pool here."""
    if lab.clock == "virtual":
        from switchsum.experiments.virtual_ranks import VirtualRankPool

        return cast(RankPool, VirtualRankPool(lab, **options))
    return RankPool(lab, **options)


def run_on_ranks(
    lab: Lab,
    tenant: str,
    function: Callable[..., Any],
    *arguments: Any,
    timeout: float = DEFAULT_TIMEOUT_S,
    **options: Any,
) -> list[Any]:
    """`function(job, *arguments)` on every rank, and the results in rank order. See `start_on_ranks`."""
    with start_on_ranks(lab, tenant, function, *arguments, **options) as pool:
        return pool.results(timeout)


def start_on_ranks(
    lab: Lab,
    tenant: str,
    function: Callable[..., Any],
    *arguments: Any,
    per_rank: Sequence[Any] | None = None,
    connect: bool | Mapping[str, Any] = True,
    env: Mapping[str, object] | None = None,
    on_line: Callable[[int, str], None] | None = None,
) -> RankPool:
    """Start `function(job, *arguments)` on every rank, without waiting. Use the result in a `with`.

    The function, arguments and results travel by cloudpickle. Rank r also gets `per_rank[r]`, last.
    `connect` holds the options of `hostlib.connect`, and with False the function gets no job.
    `on_line(rank, text)` is given each line that a rank prints.
    """
    with ExitStack() as on_error:
        pool = on_error.enter_context(rank_pool(lab, connect=connect, env=env, on_line=on_line, once=True))
        pool.start([tenant], function, *arguments, per_rank=per_rank)
        on_error.pop_all()
    return pool


def _serve(folder: Path) -> None:
    jobs: dict[str, hostlib.Job] = {}
    wake = os.open(folder / "wake", os.O_RDONLY)
    while os.read(wake, 1):
        variables, sys.path[:], source, options, once, shared, own = pickle.loads(
            (folder / "call").read_bytes()
        )
        os.environ.update(variables)
        if source:
            import_once(*source)
        function, arguments = pickle.loads(shared)
        arguments += pickle.loads(own)
        for ended in [file for file, job in jobs.items() if not os.path.exists(file) or _has_failed(job)]:
            jobs.pop(ended).close()  # A later tenant with the same id needs its ports.
        with ExitStack() as leave:  # Leaving on an error tells the other ranks, which would wait.
            if options is not None:
                file = os.environ[JOB_VARIABLE]
                jobs[file] = leave.enter_context(jobs.get(file) or hostlib.connect(**options))
                arguments = (jobs[file], *arguments)
            result = function(*arguments)
            if not once:
                leave.pop_all()
        (folder / "unfinished").write_bytes(dumps(result))
        (folder / "unfinished").replace(folder / "result")
        if once:
            return


def _has_failed(job: hostlib.Job) -> bool:
    try:
        job.check()
    except hostlib.SwitchsumError:
        return True
    return False


if __name__ == "__main__":
    _serve(Path(sys.argv[1], os.environ["RANK"]))
