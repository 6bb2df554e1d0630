"""The protocol fills fast links, on a call and on the next, and a seed fixes every time and counter.

A call's opening round and its last round trip weigh more in a small array. So the quick cases hold the
rate between two sizes to the same bars as the full ones hold whole calls.
"""

import numpy as np
import pytest

from switchsum.experiments.framework import run_on_ranks
from switchsum.lab import Lab
from switchsum.topologies import leaf_spine

MB = 1 << 20
FAST = {"link_mbit": 100_000, "delay_us": 1}
FASTER = {"link_mbit": 400_000, "delay_us": 5}


def timed_sums(job, sizes):
    seconds = []
    for size in sizes:
        array = np.full(size // 4, job.rank, np.float32)
        job.barrier()
        began = job.now()
        job.allreduce(array)
        seconds.append(job.now() - began)
        assert array.min() == array.max() == sum(range(job.size))
    return seconds


def run(sizes, topology="two-racks", seed=7, **options):
    """Each call's seconds on its slowest rank, the counters, and the link crossings."""
    with Lab(topology, clock="virtual", seed=seed, **options) as lab:
        lab.admit("job", workers=len(lab.topology.workers))
        seconds = np.max(run_on_ranks(lab, "job", lambda job: timed_sums(job, sizes)), axis=0)
        return seconds, lab.counters(), lab.simulator.network.state.crossings


def shares_of_the_link(size, **options):
    return 8 * size / run([size, size], **options)[0] / (options["link_mbit"] * 1e6)


def share_between(small, large, **options):
    seconds = run([large, small, large], **options)[0][1:]  # The first call opens the windows.
    return 8 * (large - small) / (seconds[1] - seconds[0]) / (options["link_mbit"] * 1e6)


@pytest.mark.parametrize(
    ("small", "large", "options", "least"),
    [(MB, 3 * MB, FAST, 0.95), (2 * MB, 6 * MB, FASTER, 0.85), (MB // 8, MB // 2, FAST | {"mtu": 336}, 0.57)],
)
def test_each_further_byte_moves_at_nearly_the_links_rate(small, large, options, least):
    assert least <= share_between(small, large, **options) < 1


def test_loss_costs_little():
    lossless, lossy = (run([4 * MB] * 2, loss=loss, **FAST)[0] for loss in (0, 0.1))
    assert 0.85 <= min(lossless / lossy) < 1


def test_a_seed_fixes_times_and_counters():
    def outcome(seed):
        seconds, *rest = run([MB // 8] * 2, seed=seed, loss=1, mtu=1500, **FAST)
        return seconds.tolist(), *rest

    assert outcome(1) == outcome(1) != outcome(2)


@pytest.mark.full
def test_link_crossings_grow_in_line_with_the_ranks():
    few, many = (run([MB // 2], leaf_spine(leaves, 2, 4), **FAST)[2] for leaves in (2, 8))
    assert 3 < many / few < 4.5


@pytest.mark.full
@pytest.mark.parametrize(
    ("size", "options", "least"), [(64 * MB, FASTER, 0.85), (16 * MB, FAST | {"mtu": 336}, 0.57)]
)
def test_a_long_fabric_and_small_packets(size, options, least):
    assert min(shares_of_the_link(size, **options)) >= least


@pytest.mark.full
def test_100_gbit_with_and_without_loss():
    lossless, lossy = (shares_of_the_link(64 * MB, loss=loss, **FAST) for loss in (0, 0.1))
    assert min(lossless) >= 0.95
    assert 0.85 <= min(lossy / lossless) < 1


def test_ranks_in_step_get_through_a_buffer_too_small_for_all_their_resends():
    def spill(job):
        return job.allreduce(np.ones(3000, np.int32)).tolist()

    with Lab(leaf_spine(1, 0, 4), clock="virtual", switch_slots=0, queue_kb=17, host_jitter=0, **FAST) as lab:
        lab.admit("job", workers=4)
        assert run_on_ranks(lab, "job", spill, connect={"timeout": 5}) == [[4] * 3000] * 4


def test_a_ring_keeps_its_links_busy_between_steps():
    def second_ring(job):
        array = job.flows.ring_allreduce(np.ones(MB // 4, np.float32))
        job.barrier()
        began = job.now()
        assert (job.flows.ring_allreduce(array) == 16).all()
        return job.now() - began

    with Lab(leaf_spine(4, 3, 1), clock="virtual", link_mbit=50) as lab:
        lab.admit("job", workers=4)
        on_the_wire_s = 8 * (1.5 * MB) / 50e6
        assert on_the_wire_s / max(run_on_ranks(lab, "job", second_ring)) >= 0.95  # Whole chunks give 0.89.
