"""The three modes on `four-racks`, judged by the switches' counters."""

import contextlib
import time

import numpy as np
import pytest

from support import multipath_ranks
from support.labs import eventually
from switchsum.experiments.multipath import fabric
from switchsum.experiments.multipath.patterns import PATTERNS
from switchsum.hostlib.description import MULTIPATH_MODES
from switchsum.lab import Lab

pytestmark = pytest.mark.full

UPLINK_MBIT = {"embedded": 50, "bmv2": 15}
SPINES = ("spine1", "spine2", "spine3")
# What each rank sends: enough that rounding to whole packets stays well under the 3% that is allowed.
# The all-to-all also opens the connections, and TCP resends a few dozen packets while their timers settle.
EVEN_BYTES = {"alltoall": 4_800_000, "ring": 800_000, "halving-doubling": 800_000, "aggregation": 2_400_000}


@pytest.fixture(scope="module")
def lab(switch):
    with Lab("four-racks", switch=switch, link_mbit=0, uplink_mbit=UPLINK_MBIT[switch]) as lab:
        yield lab


@pytest.fixture
def admit(lab):
    with contextlib.ExitStack() as stack:
        yield lambda hosts, mode, name=None: stack.enter_context(
            lab.temporary_tenant(name=name, hosts=hosts, multipath=mode)
        )


@pytest.fixture
def pairs(lab, admit):
    """For each mode, a tenant that sends flows between leaves 1 and 2, and one that sums between 3 and 4."""
    names = []
    for mode, team in zip(("ecmp", "split", "spray"), fabric.teams(lab.topology), strict=False):
        names += [admit(team[:2], mode, f"flow-{mode}"), admit(team[2:], mode, f"sum-{mode}")]
    return names


def keep_busy(pool, tenants, folder):
    folder.mkdir(exist_ok=True)
    pool.start(tenants, multipath_ranks.keep_busy, folder)
    eventually(lambda: len(list(folder.glob("started-*"))) == 2 * len(tenants), 60)


@pytest.mark.alone  # Behind a switch that is short of CPU, TCP resends needlessly and unevenly.
@pytest.mark.parametrize("mode", ["ecmp", "split", "spray"])
def test_split_and_spray_load_uplinks_evenly_and_ecmp_collides(lab, pool, admit, mode):
    everyone = [admit(fabric.scattered(lab.topology), mode)]
    aggregating = [admit(team, mode) for team in fabric.teams(lab.topology)]
    imbalance = {}
    for pattern in PATTERNS:
        tenants = aggregating if pattern == "aggregation" else everyone
        size = 400_000 if mode == "ecmp" else EVEN_BYTES[pattern]
        measured = fabric.measure(lab, pool, tenants, pattern, size)
        assert measured.correct
        assert sum(measured.loads.values()) > 12 * size  # The traffic did cross the spines.
        assert [link for link in lab.controller.status()["links"] if link["sick"]] == []
        imbalance[pattern] = measured.imbalance
    print(imbalance)
    if mode == "ecmp":
        assert min(imbalance["ring"], imbalance["aggregation"]) > 1.15
    else:
        assert max(imbalance.values()) <= 1.03


def test_sums_are_bit_identical_in_all_modes(lab, pool, admit):
    tenants = list(map(admit, fabric.teams(lab.topology), MULTIPATH_MODES))
    digests = pool.call(tenants, multipath_ranks.digest_of_sum)
    assert len(digests) == 16 and len(set(digests)) == 1


@pytest.mark.alone
def test_spraying_over_unequally_loaded_spines_seldom_resends(lab, pool, admit):
    first, second, *_ = fabric.teams(lab.topology)
    tenants = [admit(first, "spray"), admit(second, "ecmp")]  # The second loads one spine of each leaf.
    before = fabric.uplink_bytes(lab)
    counts = pool.call(tenants, multipath_ranks.resends_of_a_sum, 3_000_000)
    loads = [load - before[uplink] for uplink, load in fabric.uplink_bytes(lab).items()]
    resent, sent = np.sum(counts[:4], axis=0)
    print(f"resent {resent} of {sent}")
    assert max(loads) > 2 * min(loads)
    assert sent > 1000 and resent < 0.01 * sent


@pytest.mark.alone
def test_transfers_outlive_the_loss_of_any_uplink_which_is_then_used_again(lab, pool, pairs, tmp_path):
    for spine in SPINES:  # One of them is the spine that ecmp's hash chose.
        keep_busy(pool, pairs, tmp_path / spine)
        cut_at = time.monotonic()
        for leaf in ("leaf1", "leaf3"):
            lab.link(leaf, spine, up=False)
        for leaf in ("leaf1", "leaf3"):
            fabric.set_uplink(lab, pairs, (leaf, spine), up=False)
        (tmp_path / spine / "stop").touch()
        rounds = pool.results()
        for leaf in ("leaf1", "leaf3"):
            fabric.set_uplink(lab, pairs, (leaf, spine), up=True)
        assert not [outcome for outcome in rounds if isinstance(outcome, str)]
        assert all(times[0] < cut_at < times[-1] for times in rounds)
        pauses = {tenant: np.diff(times).max() for tenant, times in zip(pairs, rounds[::2], strict=True)}
        print(spine, {tenant: round(float(pause), 2) for tenant, pause in pauses.items()})
        assert max(pauses.values()) < 2

    for tenant in pairs[2:]:
        kind, leaf = ("aggregation", "leaf3") if tenant.startswith("sum") else ("alltoall", "leaf1")
        loads = fabric.measure(lab, pool, [tenant], kind, 300_000).loads
        assert min(loads[leaf, spine] for spine in SPINES) > 80_000


def test_a_stalled_flow_is_nudged_and_its_messages_stay_whole(lab, pool, admit, tmp_path):
    sender, receiver, *_ = fabric.teams(lab.topology)[0]
    tenants, link = [admit([sender, receiver], "ecmp")], (receiver, lab.topology.host(receiver).leaf)
    assert pool.call(tenants, multipath_ranks.send_to_rank_1, 10) == [None, 10]
    lab.link(*link, up=False)
    try:
        pool.start(tenants, multipath_ranks.send_until_nudged, tmp_path)
        eventually((tmp_path / "nudged").exists)
    finally:
        lab.link(*link, up=True)
    assert pool.results() == [None, [[0, 1, 2], [0, 1, 2, 3]]]


def test_with_no_path_left_every_rank_is_told_so(lab, pool, pairs, tmp_path):
    keep_busy(pool, pairs, tmp_path)
    uplinks = [(leaf, spine) for leaf in ("leaf1", "leaf3") for spine in SPINES]
    try:
        for uplink in uplinks:
            lab.link(*uplink, up=False)
        messages = pool.results()
    finally:
        for uplink in uplinks:
            lab.link(*uplink, up=True)
    for message in messages:
        assert message.startswith("NoPathError") and "no path" in message, messages
