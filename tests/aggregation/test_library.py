"""The host library as a script meets it, on both switches."""

import os
import signal

import pytest

from support.labs import alive, python, run_python
from switchsum.lab import Lab

PRELUDE = """
    import json, os, sys, time
    import numpy as np
    from switchsum.hostlib import *

    def caught(call, *arguments, **options):
        try:
            call(*arguments, **options)
        except SwitchsumError as error:
            return [type(error).__name__, str(error)]
"""


@pytest.fixture(scope="module")
def lab(switch):
    with Lab("two-racks", switch=switch) as running:
        running.admit("three", 3)
        running.admit("one", 1)
        yield running


def run(lab, source, tenant="three"):
    return run_python(lab, tenant, PRELUDE + source)


@pytest.mark.parametrize("tenant", ["one", "three"])
@pytest.mark.full
def test_every_type_at_lengths_around_a_packet(lab, tenant):
    wrong = run(
        lab,
        """
    with connect() as job:
        wrong = []
        for dtype in ("f2", "f4", "f8", "i4", "i8", ">f4", ">i8"):
            for length in (0, 1, *(edge + by for edge in (512, 1024, 2048, 4096, 6144) for by in (-1, 0, 1))):
                base = (np.arange(length) % 50 - 25).astype(dtype)
                array = (base * (job.rank + 1)).astype(dtype)
                if job.allreduce(array) is not array or (array != base * sum(range(job.size + 1))).any():
                    wrong.append([dtype, length])
        print(json.dumps([wrong, job.allreduce(np.array(job.rank * 2.0), op="mean").item() + 1 - job.size]))
    """,
        tenant,
    )
    assert wrong == [[[], 0]] * len(wrong)


@pytest.mark.full
def test_small_values_beside_a_large_one_keep_their_digits(lab):
    right = run(
        lab,
        """
    with connect() as job:
        arrays = [np.resize(np.array([1.5e9, 2.34567, 3e-4], "f4"), length) for length in (3, 100, 4096)]
        print(json.dumps([np.array_equal(job.allreduce(array.copy()), array * 3) for array in arrays]))
    """,
    )
    assert right == [[True] * 3] * 3


def test_no_first_call_stops_to_import_a_module(lab):
    imported = run(
        lab,
        """
    with connect() as job:
        loaded = set(sys.modules)
        job.barrier()
        for length in (3, 1000, 100_000):
            for dtype in ("f2", "f4", "f8", "i8"):
                array = np.ones(length, dtype)
                job.allreduce(array), job.reduce(array), job.reduce_scatter(array), job.allgather(array)
                job.broadcast(array), job.alltoall([array] * job.size), job.flows.ring_allreduce(array)
        print(json.dumps(sorted(set(sys.modules) - loaded)))
    """,
    )
    assert imported == [[]] * 3


def test_views_are_reduced_in_place_and_their_gaps_untouched(lab):
    right = run(
        lab,
        """
    with connect() as job:
        right = []
        for view in (lambda a: a.T, lambda a: a[::2, 1::3], lambda a: a[::-1], lambda a: a[:, 7]):
            start = np.arange(12_000, dtype="f4").reshape(100, 120)
            whole, expected = start * (job.rank + 1), start * (job.rank + 1)
            view(expected)[...] = view(start) * 6
            job.allreduce(view(whole))
            right.append(bool((whole == expected).all()))
        mixed = np.array(start, order="CF"[job.rank % 2])
        print(json.dumps([*right, bool((job.allreduce(mixed) == 3 * start).all())]))
    """,
    )
    assert right == [[True] * 5] * 3


def test_collectives_in_flight_finish_in_order_even_on_one_array(lab):
    outcomes = run(
        lab,
        """
    with connect() as job:
        shared, order = np.ones(5000, "f4"), []
        arrays = [np.ones(100_000, "f4"), np.ones(0), shared, np.ones(1, "i4"), shared, shared[:10]]
        futures = [job.allreduce_async(array) for array in arrays]
        for number, future in enumerate(futures):
            future.add_done_callback(lambda _, number=number: order.append(number))
        job.barrier()
        print(json.dumps([order, [float(x) for x in (arrays[0][-1], shared[0], shared[-1])]]))
    """,
    )
    assert outcomes == [[[0, 1, 2, 3, 4, 5], [3, 27, 9]]] * 3


def test_ranks_that_disagree_all_see_the_difference_and_go_on(lab):
    outcomes = run(
        lab,
        """
    with connect() as job:
        odd, array = job.rank == 1, np.ones(10 + (job.rank == 1), "f4")
        print(json.dumps([
            caught(job.allreduce, array),
            caught(job.allreduce, np.ones(4, "f8" if odd else "i4")),
            caught(job.barrier) if odd else caught(job.allreduce, np.ones(4), op="mean"),
            [float(array[0]), job.allreduce(np.ones(1))[0]],
        ]))
    """,
    )
    for length, dtype, kind, values in outcomes:
        assert {length[0], dtype[0], kind[0]} == {"MismatchError"}
        assert "ranks 0, 2: allreduce(10 float32" in length[1]
        assert "rank 1: allreduce(11 float32" in length[1]
        assert "int32" in dtype[1] and "float64" in dtype[1]
        assert "rank 1: barrier()" in kind[1]
        assert values == [1, 3]


@pytest.mark.full
def test_ranks_that_never_start_are_named(lab):
    source = """
    if os.environ["RANK"] == "0":
        print(json.dumps(caught(connect, timeout=2)))
    """
    assert run(lab, source)[0] == ["DeadlineError", "ranks 1, 2 did not connect within 2 s"]


@pytest.mark.full
def test_a_live_rank_that_never_comes_is_named(lab):
    outcomes = run(
        lab,
        """
    job = connect()
    job.timeout_s = 1.5  # A short timeout in `connect` itself would race the ranks' start.
    if job.rank == 2:
        while not caught(job.check):
            time.sleep(0.05)
    print(json.dumps(caught(job.barrier)))
    """,
    )
    assert "DeadlineError" in (outcomes[0][0], outcomes[1][0])
    assert all("waited 1.5 s for rank 2 in barrier()" in message for _, message in outcomes)


def test_a_rank_that_leaves_early_is_named(lab):
    outcomes = run(
        lab,
        """
    with connect() as job:
        if job.rank:
            print(json.dumps(caught(job.allreduce, np.ones(3))))
    """,
    )
    assert all(
        kind == "PeerError" and "rank 0" in message and "left" in message for kind, message in outcomes[1:]
    )


@pytest.mark.full
def test_a_second_connection_is_refused_and_a_later_one_is_not(lab):
    outcomes = run(
        lab,
        """
    with connect() as job:
        second = caught(connect)
        job.barrier()
    with connect() as again:
        total = again.allreduce(np.ones(1))[0]
        print(json.dumps([second, caught(job.barrier)[0], again.run != job.run, total]))
    """,
    )
    for second, *rest in outcomes:
        assert "one run at a time" in second[1]
        assert rest == ["ClosedError", True, 3]


@pytest.mark.full
def test_a_forked_child_neither_uses_the_job_nor_hides_its_parents_death(lab):
    source = """
    job = connect()
    if (child := os.fork()) == 0:
        sys.exit(caught(job.barrier)[0] != "ClosedError")  # Exit handlers run here, and must send nothing.
    assert os.waitpid(child, 0)[1] == 0
    assert job.allreduce(np.ones(1))[0] == 3
    if job.rank == 0:
        if os.fork() == 0:
            os.closerange(0, 3)
            time.sleep(60)
        os._exit(0)
    print(json.dumps(caught(job.barrier)))
    """
    assert all(kind == "PeerError" and "rank 0" in message for kind, message in run(lab, source)[1:])


@pytest.mark.full
def test_ctrl_c_stops_a_rank_in_mid_collective_and_tells_the_others(lab):
    source = """
    with connect() as job:
        array = np.zeros(1 << 22, "f4")
        print("reducing")
        while True:
            job.allreduce(array)
    """
    with lab.start("three", python(PRELUDE + source), grace_s=None) as started:
        started.wait_for("reducing")
        os.kill(started.pids[1], signal.SIGINT)
        ranks = started.wait(60).ranks
    assert "KeyboardInterrupt" in ranks[1].stderr
    assert all("PeerError: rank 1" in ranks[other].stderr for other in (0, 2))
    assert not any(map(alive, started.pids))
