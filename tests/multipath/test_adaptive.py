"""Hosts that steer for themselves, with the controller stopped. Speeds are judged on the virtual clock."""

import contextlib
import itertools

import numpy as np
import pytest

from support.labs import REPOSITORY, eventually
from switchsum.experiments.framework import run
from switchsum.experiments.multipath.fabric import measure, scattered, sent_by
from switchsum.experiments.multipath.faults import EXPERIMENT
from switchsum.experiments.ranks import rank_pool
from switchsum.lab import Lab
from switchsum.topologies import leaf_spine

LINK = ("leaf2", "spine1")
HOSTS = {"sum": ["h1", "h2", "h3", "h4"], "ring": ["h1", "h3"], "scatter": ["h1", "h2", "h3", "h4"]}
full = pytest.mark.full


def one_step(job, kind, size_bytes):
    call = {"sum": job.allreduce, "ring": job.flows.ring_allreduce, "scatter": job.reduce_scatter}[kind]
    assert (call(np.full(size_bytes // 4, job.rank + 1, np.float32)) == job.size * (job.size + 1) / 2).all()


def sent(lab, spine="spine1"):
    return sent_by(lab, "leaf2")[spine]


@contextlib.contextmanager
def unaided_job(kind, size_bytes, **options):
    """Yields the lab, and a function that times one step."""
    with Lab(leaf_spine(2, 3, 2), clock="virtual", **options) as lab, rank_pool(lab) as pool:
        lab.admit("job", hosts=HOSTS[kind], server="srv1", multipath="adaptive")
        lab.kill("controller")

        def step():
            began = lab.now()
            pool.call(["job"], one_step, kind, size_bytes)
            return lab.now() - began

        step()
        yield lab, step


@pytest.mark.parametrize(
    ("kind", "spine", "seed", "into_step"),
    [
        pytest.param(*case, marks=() if case == ("sum", 2, 1, 0.5) else full)
        # Between them, the spines carry every control connection.
        for case in itertools.product(HOSTS, (1, 2, 3), (1, 2, 3), (0.02, 0.5, 0.97))
    ],
)
def test_a_job_is_back_to_speed_a_millisecond_after_an_uplink_fails(kind, spine, seed, into_step):
    options = {"link_mbit": 100_000, "delay_us": 1, "seed": seed, "hash_seed": seed - 1}
    with unaided_job(kind, 4_000_000, **options) as (lab, step):
        healthy_s = step()
        lab.link("leaf2", f"spine{spine}", up=False, after_s=into_step * healthy_s)
        due = lab.now() + into_step * healthy_s + 0.001
        while lab.now() + healthy_s < due:
            step()
        assert lab.now() <= due and 3 * healthy_s / (step() + step() + step()) > 0.85


@full
@pytest.mark.parametrize("seed", [2, 3, 4])
def test_flows_are_back_in_a_millisecond_wherever_their_acknowledgements_return(seed):
    settings = {"case": ["no-controller"], "mode": ["adaptive"], "pattern": ["ring"], "spine": [1, 2, 3]}
    settings |= {"size": [4 << 20], "settle_ms": [1], "steps": [3]}
    options = {"clock": "virtual", "link_mbit": 100_000, "delay_us": 1, "hash_seed": seed}
    speeds = run(EXPERIMENT, settings, lab_options=options).values("speed")
    assert len(speeds) == 3 and min(speeds) > 0.85


@full
def test_a_busy_even_fabric_is_about_as_fast_as_under_split():
    seconds = {}
    for mode in ("split", "adaptive"):
        options = {"link_mbit": 100_000, "delay_us": 1, "seed": 1}
        with Lab(leaf_spine(4, 8, 8), clock="virtual", **options) as lab, rank_pool(lab) as pool:
            lab.admit("job", hosts=scattered(lab.topology), multipath=mode)
            seconds[mode] = sum(
                measure(lab, pool, ["job"], "halving-doubling", 8 << 20).seconds for _ in range(2)
            )
    assert seconds["adaptive"] < 1.1 * seconds["split"]


@full
def test_a_control_connection_that_draws_dead_paths_many_times_does_not_back_off_for_them():
    with unaided_job("sum", 4_000_000, link_mbit=100_000, delay_us=1, seed=4, hash_seed=3) as (lab, step):
        lab.link("leaf2", "spine2", up=False, after_s=step() / 2)
        assert step() + step() < 0.002


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        pytest.param(kind, fault, marks=full, id=f"{kind}-{fault}")
        for kind in ("sum", "ring")
        for fault in ({"mbit": 5}, {"loss": 5}, {"loss": 30}, {"loss": 60})
    ],
)
def test_a_job_leaves_a_slow_or_lossy_uplink_and_takes_it_back(kind, fault):
    with unaided_job(kind, 1_000_000, link_mbit=50, seed=1) as (lab, step):
        healthy_s, began = step(), lab.now()
        lab.link(*LINK, **fault)
        while lab.now() < began + 3 - healthy_s:
            step()
        assert healthy_s / np.mean([step() for _ in range(12)]) > 0.85
        lab.link(*LINK, mbit=50, loss=0)
        due, carried = lab.now() + 10, 0
        while carried < 300_000:  # Of a step's 1 MB.
            before = sent(lab)
            step()
            carried = sent(lab) - before
            assert lab.now() < due


@full
def test_the_experiment_shows_that_only_adaptive_needs_no_controller():
    settings = {"case": ["no-controller"], "mode": ["split", "adaptive"], "steps": [12]}
    results = run(EXPERIMENT, settings, lab_options={"clock": "virtual"})
    assert all(results.values("correct"))
    assert results.median("speed", mode="split") < 0.5 < 0.85 < results.median("speed", mode="adaptive")
    assert results.median("return_s", mode="adaptive") < 10
    last = results.select(mode="adaptive", sample=25)
    assert len(last) == 3 and sum(row["uplink_mbit"] for row in last[1:]) > 40


@full
def test_a_lab_with_no_controller_outlives_the_loss_of_each_uplink(switch):
    with Lab(leaf_spine(2, 3, 1), switch=switch, link_mbit=10) as lab, rank_pool(lab) as pool:
        own = f"{REPOSITORY}/examples/congestion_dctcp.py:Dctcp"
        lab.admit("job", workers=2, server="srv1", multipath="adaptive", congestion=own)
        lab.kill("controller")

        def steps():
            for kind in HOSTS:
                pool.call(["job"], one_step, kind, 200_000)

        def in_use(spine):
            before = sent(lab, spine)
            steps()
            return sent(lab, spine) - before > 50_000

        for spine in ("spine1", "spine2", "spine3"):  # The control connection is on one of them.
            eventually(lambda spine=spine: in_use(spine), 60)
            lab.link("leaf2", spine, up=False)
            steps()
            steps()
            lab.link("leaf2", spine, up=True)
        eventually(lambda: in_use("spine3"), 60)
