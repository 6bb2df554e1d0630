"""Which calls the server sums with which."""

import threading

import numpy as np
import pytest

from support.control import ControlPlane
from switchsum.hostlib import ArgumentError, stream
from switchsum.hostlib.protocol.calls import CallNames
from switchsum.hostlib.protocol.collectives import Caller
from switchsum.hostlib.rank import streams


def test_very_short_arrays_are_summed_by_the_opening_round_alone():
    plane = ControlPlane(3)
    calls = [plane.allreduce(rank, [1.5e9, 2.34567, 3e-4]) for rank in range(3)]
    for core, call in zip(plane.ranks, calls, strict=True):
        assert list(core.finished()) == [call]
        assert call.result.tolist() == pytest.approx([4.5e9, 7.03701, 0.0009], rel=1e-7)
        assert core.data.transmit(0) == []
        assert (core.report()["switch_bytes"], core.report()["host_bytes"]) == (0, 12)


def test_streams_started_in_different_orders_are_matched_by_name_and_run_in_one_order():
    plane = ControlPlane(2)
    first = [plane.allreduce(0, [1], "a"), plane.allreduce(0, [10], "b")]
    second = [plane.allreduce(1, [20], "b"), plane.allreduce(1, [2], "a")]
    assert [call.result[0] for call in first + second] == [3, 30, 30, 3]
    assert [[call.stream for call in core.finished()] for core in plane.ranks] == [["b", "a"]] * 2


def test_a_call_that_waits_for_its_memory_holds_up_only_its_own_stream():
    plane = ControlPlane(2)
    earlier = plane.allreduce(0, [1], "a")
    plane.allreduce(0, [0], "a", codec=earlier.codec)
    other = plane.allreduce(0, [10], "b")
    plane.allreduce(1, [20], "b")
    assert other.result[0] == 30


@pytest.mark.parametrize(
    ("callers", "refused"),
    [
        ([("p0", "a", ["a", "b"]), ("p1", "b", ["a", "b"])], True),
        ([("p0", "a", ["a"]), ("p1", "MainThread", ["a"])], True),
        ([("p0", "a", ["a", "b"]), ("p1", "a", ["a", "b"])], False),
        ([("p0", "a", ["a"]), ("p1", "b", ["b"])], False),  # Each rank has one calling thread.
        ([("p0", "a", ["a", "b"]), ("p0", "b", ["a", "b"])], False),  # The ranks are threads of one process.
    ],
)
def test_like_calls_from_threads_that_belong_apart_are_never_summed(callers, refused):
    plane = ControlPlane(2)
    calls = [plane.allreduce(rank, [rank + 1], caller=Caller(*callers[rank])) for rank in range(2)]
    assert [call.result[0] for call in calls] == ([1, 2] if refused else [3, 3])
    assert all(("from different threads" in str(call.error)) == refused for call in calls)


def test_a_race_on_one_rank_is_refused_on_all():
    plane = ControlPlane(2)
    calls = [plane.allreduce(0, [1], racing=True), plane.allreduce(1, [2])]
    assert all("two threads of rank 0" in str(call.error) for call in calls)
    assert [call.result[0] for call in calls] == [1, 2]


def test_a_stream_belongs_to_the_thread_that_entered_it():
    seen = []
    with stream("outer"):
        thread = threading.Thread(target=lambda: seen.append(streams.current()))
        thread.start()
        thread.join(10)
        seen.append(streams.current())
    assert [*seen, streams.current()] == ["", "outer", ""]
    with pytest.raises(ArgumentError, match="stream is 3"), stream(3):
        pass


def test_call_names_stay_short_and_distinct_however_deep_callbacks_nest():
    names, name, seen = CallNames(), "", set()
    for _ in range(5000):
        name = names.next(name)
        seen.add(name)
    assert len(seen) == 5000 and max(map(len, seen)) <= 64
    assert names.next("") == "/2"


def test_a_rank_is_moving_until_it_has_let_go_of_an_array_that_needed_no_packet():
    plane = ControlPlane()
    core = plane.ranks[0]
    assert not core.moving
    for rank in range(4):
        plane.allreduce(rank, np.zeros(5000))
    assert len(list(core.finished())) == 1
    assert core.moving
    assert core.data.transmit(0.0) == []
    assert not core.moving
