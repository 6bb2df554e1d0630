"""Congestion controls and path rules: the built-in ones as pure classes, and users' in jobs."""

import sys

import numpy as np
import pytest

from support.labs import REPOSITORY, eventually, switchsum
from switchsum import topologies
from switchsum.controller.daemon.store import StateStore
from switchsum.controller.errors import BadRequest
from switchsum.controller.plan.admission import Request, place
from switchsum.experiments.framework import run_on_ranks
from switchsum.experiments.multipath import fabric, patterns
from switchsum.experiments.ranks import rank_pool
from switchsum.hostlib import RuleError, SwitchsumError
from switchsum.hostlib.protocol.steering import Wishes
from switchsum.hostlib.rules import Adaptive, DelayTarget, Feedback, WindowFeedback
from switchsum.hostlib.user_rules import load_congestion, load_path_rule
from switchsum.lab import Lab
from switchsum.topologies import leaf_spine

DCTCP = f"{REPOSITORY}/examples/congestion_dctcp.py:Dctcp"
QUICKEST = f"{REPOSITORY}/examples/multipath_quickest.py:Quickest"
BASES = {"congestion": "CongestionControl", "multipath": "PathRule"}


def write_rule(folder, option, body, encoding="utf-8", newline="\n"):
    """`update` is on line 3, and `body` on line 4."""
    lines = ["from switchsum.hostlib.rules import *", f"class Mine({BASES[option]}):"]
    lines += ["    def update(self, feedback):", f"        {body}", ""]
    (folder / "mine.py").write_bytes(newline.join(lines).encode(encoding))
    return f"{folder}/mine.py:Mine"


@pytest.fixture
def lab():
    with Lab(leaf_spine(2, 3, 2), clock="virtual", link_mbit=1000, seed=1) as lab:
        yield lab


def feed(rule, now, *paths):
    return rule.update([Feedback(now, 0.001, *counts) for counts in paths])


@pytest.mark.parametrize(
    ("trouble", "looks"),
    [((0.001, 50, 0, 10), 1), ((0.001, 50, 10, 0), 3), ((0.007, 50, 0, 0), 3)],
    ids=["loss", "marks", "delay"],
)
def test_adaptive_rests_a_troubled_path_and_takes_it_back(trouble, looks):
    rule, clean = Adaptive(3), (50, 0, 0)
    feed(rule, 0, clean, clean, clean)
    shares = [rule.update([Feedback(1, *trouble), *[Feedback(1, 0.001, 50)] * 2]) for _ in range(3)]
    assert [bool(each[0]) for each in shares].index(False) < looks and shares[-1] == [0, 1, 1]
    assert 0 < feed(rule, 2, (0, 0, 0), clean, clean)[0] < 1
    assert [feed(rule, 2 + step / 1000, clean, clean, clean) for step in range(40)][-1] == [1, 1, 1]


def test_a_queue_that_all_paths_share_does_not_hide_a_narrow_one():
    rule = Adaptive(2)
    feed(rule, 1, (50,), (50,))
    for _ in range(3):
        shares = rule.update([Feedback(1, 0.008, 50), Feedback(1, 0.006, 50)])
    assert shares == [0, 1]


def test_a_path_that_is_new_has_not_shown_that_it_has_room():
    rule = Adaptive(2)
    shares = [feed(rule, 1 + trips / 1000, (50, 10), (50, 0)) for trips in range(0, 160, 10)]
    assert shares == [[1, 1]] * 15 + [[0, 1]]


def test_marks_that_move_from_path_to_path_move_no_share():
    rule = Adaptive(4)
    for step in range(30):
        assert feed(rule, 1 + step / 1000, *((50, 5 * (step % 3 == path)) for path in range(4))) == [1] * 4


def test_among_full_paths_a_long_queue_costs_a_little_share_and_no_rest():
    rule = Adaptive(2)
    feed(rule, 1, (50, 10), (50, 10))
    for look in range(1, 5):
        shares = rule.update([Feedback(1 + look / 1000, 0.005, 50, 10), Feedback(1 + look / 1000, 0.002, 50)])
        assert shares == pytest.approx([0.8**look, 1])


@pytest.mark.parametrize("multipath", ["split", "spray", "adaptive"])
def test_tenants_in_step_start_on_different_spines(lab, multipath):
    def spine_of_one_fragment(tenant):
        lab.admit(tenant, hosts=["h1", "h3"], server="srv2", multipath=multipath)
        before = fabric.sent_by(lab, "leaf1")
        run_on_ranks(lab, tenant, lambda job: job.allreduce(np.ones(1000, np.int32)))
        (spine,) = (name for name, sent in fabric.sent_by(lab, "leaf1").items() if sent > before[name] + 8000)
        return spine

    assert sorted(map(spine_of_one_fragment, "abc")) == ["spine1", "spine2", "spine3"]


@pytest.mark.parametrize("multipath", ["split", "spray", "adaptive"])
@pytest.mark.parametrize(("link_mbit", "uplink_mbit"), [(1000, 25), (100_000, 25_000)])
def test_tenants_that_fill_an_even_fabric_keep_its_links_busy(multipath, link_mbit, uplink_mbit):
    with Lab("four-racks", clock="virtual", link_mbit=link_mbit, uplink_mbit=uplink_mbit, seed=1) as lab:
        tenants = [f"team{number}" for number in range(4)]
        for tenant, hosts in zip(tenants, fabric.teams(lab.topology), strict=True):
            lab.admit(tenant, hosts=hosts, multipath=multipath)
        with rank_pool(lab) as pool:
            pool.call(tenants, patterns.meet)
            measured = fabric.measure(lab, pool, tenants, "aggregation", 4 << 20)
    # Three links bring a leaf the gradients of three racks, and the results of three other tenants.
    ideal_s = 2 * 8 * (4 << 20) / (uplink_mbit * 1e6)
    assert measured.correct and ideal_s < measured.seconds < 1.05 * ideal_s


@pytest.mark.parametrize("seed", range(3))
def test_a_tenant_that_starts_a_moment_early_does_not_crowd_the_others_out(seed):
    def late(job, delay_s):
        job.sleep(delay_s)
        return patterns.aggregation(job, 2 << 20)

    with Lab("four-racks", clock="virtual", link_mbit=1000, uplink_mbit=25, seed=seed) as lab:
        tenants = [f"team{number}" for number in range(4)]
        for tenant, hosts in zip(tenants, fabric.teams(lab.topology), strict=True):
            lab.admit(tenant, hosts=hosts)
        with rank_pool(lab) as pool:
            pool.call(tenants, patterns.meet)
            pool.start(tenants, late, per_rank=np.repeat([0, 0.002, 0.004, 0.006], 4).tolist())
            spans = pool.results()
    seconds = max(span.ended_at for span in spans) - min(span.started_at for span in spans)
    assert seconds < 1.045 * 2 * 8 * (2 << 20) / 25e6


@pytest.mark.parametrize("trouble", [(50, 0, 10), (50, 10, 0), (0, 0, 50)])
def test_trouble_that_all_paths_have_moves_nothing(trouble):
    rule = Adaptive(3)
    assert all(feed(rule, step, trouble, trouble, trouble) == [1, 1, 1] for step in range(20))


def test_a_marked_path_returns_as_soon_as_the_others_are_full():
    rule, clean, marked = Adaptive(2), (50, 0, 0), (50, 10, 0)
    feed(rule, 0, clean, clean)
    assert [feed(rule, 1, marked, clean) for _ in range(3)][-1] == [0, 1]
    assert feed(rule, 1.001, (0, 0, 0), marked) == [0.5, 1]


def test_ranks_follow_the_least_wish_that_leaves_a_path():
    wishes = Wishes()

    def wish(rank, *shares):
        return (wishes.take(rank, {"paths": 1, "shares": list(shares)}) or {}).get("shares")

    assert [wish(0, 16, 4), wish(1, 16, 8), wish(1, 0, 16), wish(0, 16, 0)] == [
        [16, 4],
        None,
        [0, 4],
        [16, 16],
    ]
    assert wishes.forget(0)["shares"] == [0, 16]


def test_the_delay_control_heeds_round_trips_once_each_and_ignores_marks():
    control = DelayTarget(100, 40)

    def update(now, trip_s, marked=0):
        control.window = control.update(WindowFeedback(now, trip_s, 10, marked, 0, 1.0, True))
        return control.window

    assert [update(10, 2, marked=10), update(11, 4), update(12, 4), update(16, 4)] == pytest.approx(
        [50, 30, 30, 18]
    )


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\n")]
)
def test_a_file_loads_however_it_was_saved_and_its_window_keeps_to_the_limit(tmp_path, encoding, newline):
    control = load_congestion(write_rule(tmp_path, "congestion", "return 1e9  # é", encoding, newline))(16, 4)
    assert (control.window, control.update(WindowFeedback())) == (4, 16)


@pytest.mark.parametrize(
    "answer", ["None", "1", "[1, 1]", "[1, 1, 1, 1]", "[0, 0, 0]", "[1, -1, 1]", "[1, 1e999, 1]", "'abc'"]
)
def test_a_path_rule_can_only_share_out_the_paths_that_it_was_given(tmp_path, answer):
    rule = load_path_rule(write_rule(tmp_path, "multipath", f"return {answer}"))(3)
    with pytest.raises(RuleError, match=r"mine.py:Mine returned .* at line 3; expected a list of 3"):
        rule.update([Feedback()] * 3)


def test_a_file_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("switchsum.hostlib.user_rules.LOAD_S", 0.3)
    (tmp_path / "mine.py").write_text(
        "import sys, threading\nsys.spinner = threading.get_ident()\nwhile True: turns = 1\n"
    )
    monkeypatch.setattr(sys, "spinner", None, raising=False)
    with pytest.raises(RuleError, match="was still running"):
        load_path_rule(f"{tmp_path}/mine.py:Mine")
    eventually(lambda: sys.spinner not in sys._current_frames())


def outcome(job, call):
    try:
        for _ in range(2):
            array = np.ones(50_000, np.float32)
            (job.flows.ring_allreduce if call == "ring" else getattr(job, call))(array)
        return array[0]
    except SwitchsumError as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("option", "call", "body", "cause"),
    [
        ("congestion", "allreduce", "return 1 / 0", "raised ZeroDivisionError at line 4"),
        ("congestion", "reduce_scatter", "raise SystemExit", "raised SystemExit at line 4"),
        ("congestion", "allreduce", "return float('nan')", "returned nan from update at line 3"),
        ("multipath", "allreduce", "return feedback[9]", "raised IndexError at line 4"),
        ("multipath", "ring", "return []", "returned [] from update at line 3"),
        ("congestion", "allreduce", "while True: self.turns = 1", "was still running at line 4 after 0.2 s"),
        (
            "multipath",
            "ring",
            "__import__('threading').Event().wait(60)",
            "was still running at line 4 after 0.2 s",
        ),
    ],
)
def test_a_broken_class_fails_its_own_job_and_no_other(lab, tmp_path, monkeypatch, option, call, body, cause):
    if "still running" in cause:
        monkeypatch.setattr("switchsum.hostlib.user_rules.CALL_S", 0.2)
    lab.admit("broken", hosts=["h1", "h3"], **{option: write_rule(tmp_path, option, body)})
    lab.admit("sound", hosts=["h1", "h3"])
    with rank_pool(lab) as pool:
        *broken, first, second = pool.call(["broken", "sound"], outcome, call)
    assert all(f"{tmp_path}/mine.py:Mine {cause}" in text for text in broken), broken
    assert any(text.startswith("RuleError") for text in broken)
    assert first == second == (1 if call == "reduce_scatter" else 2)


def window_after_a_sum(job):
    job.allreduce(np.ones(50_000, np.float32))
    return job.stats()["window"]


def test_a_rank_has_its_tenants_control_unless_it_names_one(lab, tmp_path, monkeypatch):
    write_rule(tmp_path, "congestion", "return 3")
    monkeypatch.chdir(tmp_path)
    assert lab.admit("job", workers=2, congestion="mine.py:Mine").congestion == f"{tmp_path}/mine.py:Mine"
    monkeypatch.chdir("/")
    assert run_on_ranks(lab, "job", window_after_a_sum) == [3, 3]
    assert min(run_on_ranks(lab, "job", window_after_a_sum, connect={"congestion": "none"})) >= 8


@pytest.mark.parametrize("pattern", ["aggregation", "ring"])
def test_a_users_shares_decide_the_uplinks_both_ways(lab, tmp_path, pattern):
    rule = write_rule(tmp_path, "multipath", "return [0, 1, 3]")
    lab.admit("job", hosts=["h1", "h3", "h4"], server="srv1", multipath=rule)
    with rank_pool(lab) as pool:
        measured = [fabric.measure(lab, pool, ["job"], pattern, 1_000_000) for _ in range(2)][-1]
    for leaf in ("leaf1", "leaf2"):
        loads = [measured.loads[leaf, f"spine{n}"] / 1e6 for n in (1, 2, 3)]
        assert measured.correct and loads == pytest.approx([0, 0.25, 0.75], abs=0.05)


def every_collective(job):
    values = np.random.default_rng(job.rank).standard_normal(40_000, dtype=np.float32)
    pair = job.group([0, 3])
    results = [job.allreduce(values.copy()), job.allgather(job.reduce_scatter(values.copy()))]
    return b"".join(map(bytes, results + ([pair.allreduce(values)] if pair else [])))


def test_sums_have_the_same_bits_under_every_rule(lab):
    lab.link("leaf2", "spine1", loss=10)
    results = []
    for number, (multipath, congestion) in enumerate(
        [
            ("split", "abe"),
            ("split", "aimd"),
            ("adaptive", "delay"),
            ("adaptive", "none"),
            (QUICKEST, DCTCP),
            ("spray", "delay"),
        ]
    ):
        lab.admit(f"job{number}", workers=4, multipath=multipath, congestion=congestion)
        results.append(run_on_ranks(lab, f"job{number}", every_collective))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"congestion": "bbr"}, "congestion is 'bbr'; expected abe, aimd, delay, none or FILE.py:CLASS"),
        ({"multipath": ["split"]}, "expected ecmp, split, spray, adaptive or FILE.py:CLASS"),
        ({"multipath": "absent.py:Mine"}, "there is no file .*absent.py"),
    ],
)
def test_admission_names_a_wrong_rule(lab, options, cause):
    with pytest.raises(BadRequest, match=cause):
        lab.admit("job", workers=2, **options)


def test_the_store_keeps_a_tenants_rules(tmp_path):
    topology, store = topologies.load("one-rack"), StateStore(tmp_path / "state")
    tenant = place(Request("job", 2, multipath=QUICKEST, congestion="delay"), topology, [], 64)
    store.add(tenant)
    assert store.tenants(topology) == {"job": tenant}
    store.close()


@pytest.mark.full
def test_the_command_line_takes_rules_and_names_a_files_mistake(tmp_path):
    bench = ["bench", "--clock", "virtual", "-b", "64K", "-e", "64K"]
    assert "switchsum" in switchsum(*bench, "--multipath", QUICKEST, "--congestion", "Delay").stdout
    for option, spec, cause in (
        ("--congestion", write_rule(tmp_path, "congestion", "return ("), "mine.py, line 4"),
        ("--multipath", DCTCP, "no class Dctcp based on switchsum.hostlib.rules.PathRule"),
    ):
        assert cause in " ".join(switchsum(*bench, option, spec, status=2).stderr.split())
