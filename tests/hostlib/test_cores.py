"""The worker and server cores under loss, duplication and reordering, and each of their rules alone."""

import dataclasses
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.control import describe
from support.cores import RUN, TENANT, Network, open_transfers
from switchsum.hostlib.protocol import timers, wire
from switchsum.hostlib.protocol.congestion import Abe, Aimd, FixedWindow, window_limit
from switchsum.hostlib.protocol.feedback import WindowFeedback
from switchsum.hostlib.protocol.merging import ServerCore
from switchsum.hostlib.protocol.timers import BUSY_MACHINE, Floors
from switchsum.hostlib.protocol.worker import WorkerCore


def gradients(ranks, length, seed=0):
    return list(np.random.default_rng(seed).normal(size=(ranks, length)).astype(np.float32))


def packet(bits, value, fragment=0, *, kind=wire.GRADIENT, attempt=0, marked=0, words=1, run=RUN):
    fields = (wire.VERSION, kind, TENANT, words, marked, attempt, wire.LANES, 0, run, fragment)
    return wire.HEADER.pack(*fields, wire.pack_bitmap(bits)) + np.full(64 * words, value, ">u4").tobytes()


def result(fragment, **options):
    return packet(1, 0, fragment, kind=wire.RESULT, **options)


def answers(server, *packets):
    return [(out.fragment, int.from_bytes(out.packet[-4:]), out.rank) for out in server.receive(packets)]


def sender(control, fragments=5000):
    worker = WorkerCore(TENANT, RUN, 0, control)
    worker.submit(open_transfers([np.ones(64 * fragments, np.float32)])[0])
    return worker


def numbers(sent):
    return [fragment for fragment, _ in sent]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    seed=st.integers(0, 2**32),
    ranks=st.integers(1, 8),
    loss=st.sampled_from([0, 0.01, 0.05, 0.3]),
    duplication=st.sampled_from([0, 0.3]),
    jitter_s=st.sampled_from([0, 0.005, 2.0]),
    summing=st.sampled_from([0, 0.5, 1]),
)
def test_no_fault_changes_a_bit(ranks, **faults):
    batches = [gradients(ranks, length, length) for length in (2000, 1, 0, 700, 4200)]
    batches[3][0][100] = batches[4][0][100] = np.inf
    clean = Network(ranks).allreduce(*batches)
    for expected, results in zip(clean, Network(ranks, **faults).allreduce(*batches), strict=True):
        assert {result.tobytes() for result in results} == {expected[0].tobytes()}


def test_a_run_longer_than_the_ring_stays_exact_under_loss():
    arrays = [np.arange(32 * 3 * wire.RING, dtype=np.int32) * (rank + 1) for rank in range(2)]
    results = Network(2, loss=0.05, duplication=0.1, jitter_s=0.5, window=128).allreduce(arrays)
    assert all(np.array_equal(result, arrays[0] * 3) for result in results)


def test_late_packets_of_one_tensor_do_not_touch_the_next():
    network, second = Network(3), gradients(3, 900, seed=2)
    network.allreduce(gradients(3, 900, seed=1))
    for target, late in network.log:
        network.post(target, late)
    assert np.array_equal(network.allreduce(second), Network(3).allreduce(second))


def test_reordering_alone_causes_next_to_no_resends():
    network = Network(4, jitter_s=0.05)
    network.allreduce(gradients(4, 64 * 1500))
    assert sum(worker.resent for worker in network.workers) < 0.01 * 4 * 1500


def test_the_server_adds_disjoint_packets_and_drops_overlaps():
    server = ServerCore(TENANT, RUN, 3)
    assert answers(server, packet(0b011, 30), packet(0b110, 999), packet(0b001, 10)) == []
    assert answers(server, packet(0b100, 5)) == [(0, 35, None)]
    assert server.counters["duplicates"] == 2


def test_a_superset_replaces_what_the_server_holds():
    server = ServerCore(TENANT, RUN, 3)
    assert answers(server, packet(0b001, 10), packet(0b011, 30), packet(0b100, 5)) == [(0, 35, None)]


def test_marks_return_with_the_result():
    (out,) = ServerCore(TENANT, RUN, 2).receive([packet(1, 1, marked=1), packet(2, 1)])
    assert wire.parse(out.packet, TENANT, RUN).marked


def test_a_resend_gets_its_result_again_but_a_copy_does_not():
    server = ServerCore(TENANT, RUN, 2)
    answers(server, packet(0b11, 7))
    assert answers(server, packet(0b10, 3), packet(0b10, 3, attempt=1)) == [(0, 7, 1)]


def test_the_server_forgets_a_ring_behind_and_refuses_a_ring_ahead():
    server = ServerCore(TENANT, RUN, 1)
    assert answers(server, packet(1, 1, wire.RING)) == []
    assert len(answers(server, packet(1, 1, 0), packet(1, 1, 1), packet(1, 1, wire.RING))) == 3
    assert answers(server, packet(1, 9, 0, attempt=1), packet(1, 9, 1, attempt=1)) == [(1, 1, 0)]


@pytest.mark.parametrize(
    "foreign",
    [
        packet(2, 9, run=RUN + 1),
        packet(2, 9, words=2),
        packet(2, 9)[:-1],
        packet(4, 9),
        packet(0, 9),
        result(0),
    ],
    ids=["run", "length", "cut", "no such rank", "no rank", "result"],
)
def test_the_server_refuses_what_is_not_a_gradient_of_this_sum(foreign):
    server = ServerCore(TENANT, RUN, 2)
    assert answers(server, packet(1, 1), foreign, packet(2, 2)) == [(0, 3, None)]
    assert server.counters["refused"] == 1


def test_a_rank_stays_within_a_ring_of_its_lowest_missing_result():
    worker, highest = sender(FixedWindow(64)), 0
    for _ in range(100):
        sent = numbers(worker.transmit(0))
        highest = max([highest, *sent])
        worker.receive([result(fragment) for fragment in sent if fragment], 0)
    assert highest == wire.RING - 1
    worker.receive([result(0)], 0)
    assert numbers(worker.transmit(0))[0] == wire.RING


def test_an_overtaken_fragment_is_resent_alone_and_keeps_the_window():
    worker = sender(Aimd(16), fragments=4)
    assert numbers(worker.transmit(0)) == [0, 1, 2, 3]
    worker.receive([result(0), result(2), result(3)], 0.001)
    window, due = worker.control.window, worker.deadline(0.001)
    assert due < timers.BUSY_MACHINE.calm_timeout_s
    assert worker.transmit(due - 1e-6) == []
    ((fragment, resent),) = worker.transmit(due)
    assert (fragment, resent[wire.ATTEMPT_AT], worker.control.window) == (1, 1, window)


def test_marks_halve_the_window_once_a_round_trip():
    worker = sender(Aimd(32))
    for _ in range(5):
        worker.receive([result(fragment) for fragment in numbers(worker.transmit(0))], 0)
    assert worker.control.window == 32
    for expected in (16, 8):
        worker.receive([result(fragment, marked=1) for fragment in numbers(worker.transmit(0))], 0)
        assert worker.control.window == expected


def test_abe_takes_a_fifth_for_a_mark_but_half_at_first_and_while_sums_spill():
    worker, windows = sender(Abe(400, 400)), []
    for mark in (1, 1, 1, wire.SPILLED_MARK, 1):
        worker.receive([result(fragment, marked=mark) for fragment in numbers(worker.transmit(0))], 0)
        windows.append(worker.control.window)
    assert windows == pytest.approx([200, 160, 128, 64, 51.2])


@pytest.mark.parametrize(
    ("control", "limit", "trip_s", "window"),
    [
        (Abe, 480, 0.011, 10 + 1 + 1),  # It doubles to what the link holds, and then adds one a round trip.
        (Abe, 480, 0.009, 64),  # Several paths hold more than one link does.
        (Abe, 30, 0.011, 30),  # The queue is that of the rank's own link.
        (Aimd, 480, 0.011, 64),
    ],
)
def test_doubling_ends_when_a_queue_shows_before_a_narrow_link(control, limit, trip_s, window):
    control = control(limit)
    for _ in range(4):
        results = int(control.window)
        feedback = WindowFeedback(0, trip_s, results, base_round_trip_s=0.01, window_full=True, packet_s=1e-3)
        control.window = control.update(feedback)
    assert control.window == pytest.approx(window)


@pytest.mark.parametrize(("slowest_mbit", "step"), [(25, 1), (100_000, 480 / 128), (0, 480 / 128)])
def test_the_window_grows_at_the_pace_of_the_slowest_link(slowest_mbit, step):
    worker = sender(Aimd(480, 20))
    worker.timers.follow(dataclasses.replace(describe(), words=32, link_mbit=0, slowest_mbit=slowest_mbit))
    for marked in (1, 0):
        worker.receive([result(fragment, marked=marked) for fragment in numbers(worker.transmit(0))], 0)
    assert worker.control.window == 10 + step


@pytest.mark.parametrize(
    ("first", "parts", "mark"),
    [
        (0, [(7, 1)], 1),
        (0, [(3, 0), (4, 0)], 0),
        (0, [(3, 1), (4, 0)], wire.SPILLED_MARK),
        (64, [(3, 1), (4, 0)], 1),  # Among ranks, an owner always adds its own part.
        (64, [(1, 0), (2, 1), (4, 0)], wire.SPILLED_MARK),
    ],
)
def test_a_result_says_whether_a_marked_sum_had_spilled(first, parts, mark):
    server = ServerCore(TENANT, RUN, 3, first=first)
    (answer,) = server.receive(packet(bits, 1, first, marked=marked) for bits, marked in parts)
    assert answer.packet[wire.MARKED_AT] == mark


@pytest.mark.parametrize("control", [Abe, Aimd])
def test_losing_half_the_window_halves_it(control):
    worker = sender(control(32))
    worker.control.window = 32
    worker.receive([result(fragment) for fragment in numbers(worker.transmit(0))[16:]], 0)
    worker.transmit(worker.deadline(0))
    assert worker.control.window == 16


def test_silence_is_probed_at_a_bounded_pace():
    worker, now = sender(FixedWindow(32)), 0.0
    worker.transmit(now)
    for _ in range(300):
        assert worker.deadline(now) - now <= timers.BUSY_MACHINE.longest_timeout_s
        now = worker.deadline(now)
        sent = worker.transmit(now)
        assert numbers(sent) == [0, 1, 2, 3]
    assert sent[0][1][wire.ATTEMPT_AT] == wire.MAX_ATTEMPT


def test_another_ranks_stall_barely_moves_the_timer():
    estimate = timers.Timers()
    for elapsed_s in [0.002] * 20 + [30.0] * 5:
        estimate.sample(elapsed_s)
    estimate.saw_loss(0)
    assert estimate.timeout_s(0, failures=0) < 0.05


def test_on_a_slow_link_a_queues_delay_is_not_taken_for_loss():
    worker = sender(Aimd(16), fragments=4)
    worker.timers.packet_s = 0.013
    worker.transmit(0)
    worker.receive([result(1)], 0.001)  # A shaper's burst lets the first result through at once.
    assert worker.transmit(12 * 0.013) == []
    assert numbers(worker.transmit(worker.deadline(0.2))) == [0]


def test_both_cores_survive_mangled_packets():
    network, chance = Network(2), random.Random(1)
    network.allreduce(gradients(2, 2000))
    server, worker = ServerCore(TENANT, RUN, 2), sender(FixedWindow(32))
    for step in range(100_000):
        mangled = bytearray(chance.choice(network.log)[1])
        for _ in range(chance.randrange(3)):
            mangled[chance.randrange(wire.HEADER_BYTES)] = chance.choice([0, 1, 2, 3, 4, 32, 33, 255])
        mangled = bytes(mangled[: chance.choice([None, None, chance.randrange(len(mangled))])])
        assert all(wire.parse(out.packet, TENANT, RUN) for out in server.receive([mangled]))
        worker.transmit(step / 1000)
        worker.receive([mangled], step / 1000)
    assert server.counters["refused"] > 30_000


@pytest.mark.parametrize("link_mbit", [10, 25, 50, 100])
def test_a_slow_link_has_the_same_window_on_both_clocks(link_mbit):
    description = dataclasses.replace(describe(), words=32, link_mbit=link_mbit, slowest_mbit=link_mbit)
    assert window_limit(description, BUSY_MACHINE) == window_limit(description, Floors()) == 24
    assert window_limit(dataclasses.replace(description, slowest_mbit=1), BUSY_MACHINE) == 24
