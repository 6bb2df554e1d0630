"""What a script does with `Lab(clock="virtual")`."""

import concurrent.futures
import logging
import threading
import time
import warnings

import numpy as np
import pytest
from scapy.utils import RawPcapReader

from switchsum.experiments import free_memory
from switchsum.experiments.framework import SettingError, run_on_ranks, start_on_ranks
from switchsum.lab import Lab, LabError, LabTimeoutError, LabUsageError
from switchsum.lab.options import PROGRESS_LOGGER
from switchsum.simulator import clock


def virtual(**options):
    return Lab(**{"clock": "virtual", "link_mbit": 10_000, "delay_us": 1, "seed": 7} | options)


@pytest.fixture
def lab():
    with virtual() as running:
        running.admit("pair", hosts=["h1", "h5"])
        yield running


def timed_sum(job, values=100_000):
    ramp = np.arange(values, dtype=np.int32)
    began, total = job.now(), job.allreduce(ramp + job.rank)
    assert np.array_equal(total, job.size * ramp + sum(range(job.size)))
    return job.now() - began


def sum_and_pass_on(job):
    timed_sum(job)
    chunks = job.alltoall([np.full(20_000, job.rank)] * job.size)
    return [int(chunk[-1]) for chunk in chunks]


@pytest.mark.parametrize(
    ("policy", "multipath"), [("demand", "split"), ("static", "spray"), ("best-effort", "ecmp")]
)
def test_tenants_share_scarce_slots_and_send_flows(policy, multipath):
    with virtual(policy=policy, switch_slots=8) as lab:
        for name in "ab":
            lab.admit(name, hosts=["h1", "h2", "h5"], multipath=multipath)
        with start_on_ranks(lab, "a", sum_and_pass_on) as beside:
            assert run_on_ranks(lab, "b", sum_and_pass_on) == beside.results() == [[0, 1, 2]] * 3
        assert all(lab.counters()["tenants"][name]["leaf1"]["offered"] > 0 for name in "ab")


def test_a_seed_fixes_times_and_counters():
    def outcome(seed):
        with virtual(seed=seed, loss=2) as lab, lab.temporary_tenant(4) as tenant:
            return run_on_ranks(lab, tenant, timed_sum), lab.counters()

    assert outcome(1) == outcome(1) != outcome(2)


def test_sleeping_and_spawning_take_virtual_time(lab):
    def nap(job):
        began = job.now()
        concurrent.futures.wait([job.spawn(job.sleep, seconds) for seconds in (2, 3)])
        return job.now() - began

    assert run_on_ranks(lab, "pair", nap) == pytest.approx([3, 3])


def test_a_link_changes_at_its_time_and_the_series_shows_it(lab):
    with lab.sampling(every_s=200e-6) as series:
        assert lab.link("h1", "leaf1", mbit=1000, after_s=1e-3)["mbit"] == 10_000
        run_on_ranks(lab, "pair", timed_sum, 500_000)
    rates = {r.time_s: r.value for r in series.rows() if (r.link, r.measure) == ("h1>leaf1", "mbit")}
    assert rates[0.0008] > 9000
    assert 500 < np.mean([mbit for time_s, mbit in rates.items() if time_s > 0.0013]) < 1100


def test_a_later_change_to_no_rate_is_refused_now(lab):
    with pytest.raises(LabUsageError, match="needs a rate between h1 and leaf1"):
        lab.link("h1", "leaf1", mbit=0, after_s=1)


def test_a_capture_has_virtual_timestamps_and_spares_an_earlier_one(tmp_path):
    (earlier := tmp_path / "h1-leaf1.pcap").write_text("kept")
    with virtual(pcap=tmp_path) as lab, lab.temporary_tenant(hosts=["h1", "h2"]) as tenant:
        lab.sleep(5)
        run_on_ranks(lab, tenant, timed_sum)
    assert earlier.read_text() == "kept" and all(file.is_file() for file in tmp_path.iterdir())
    with RawPcapReader(str(tmp_path / "h1-leaf1.2.pcap")) as capture:
        assert {about.sec for frame, about in capture if len(frame) > 4000} == {5}


def test_ranks_that_wait_for_each_other_are_named_at_once(lab):
    with pytest.raises(LabTimeoutError, match="nothing is left to happen") as raised:
        run_on_ranks(lab, "pair", lambda job: job.recv(0) if job.rank else job.barrier())
    assert "rank 0 on h1 waits in barrier()" in str(raised.value)
    assert "rank 1 on h5 waits in recv" in str(raised.value)
    assert lab.now() < 0.01
    assert len(run_on_ranks(lab, "pair", timed_sum)) == 2


def test_a_launch_that_gave_up_behind_a_cut_does_not_end_the_next(lab):
    def outlast_the_old_connection(job):
        job.sleep(3)
        return job.allreduce(np.ones(100))[0]

    lab.link("h5", "leaf2", up=False)
    with pytest.raises(LabTimeoutError, match="rank 1 on h5 waits in connect"):
        run_on_ranks(lab, "pair", timed_sum, timeout=3)
    lab.link("h5", "leaf2", up=True)
    assert run_on_ranks(lab, "pair", outlast_the_old_connection) == [2, 2]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [(lambda job: time.sleep(0), r"job\.sleep"), (lambda job: threading.Thread().start(), r"job\.spawn")],
)
def test_a_rank_that_uses_the_wall_clock_is_warned(lab, mistake, advice):
    with pytest.warns(RuntimeWarning, match=advice):
        run_on_ranks(lab, "pair", mistake)


def test_a_warning_names_the_users_file_and_comes_once_for_all_ranks(lab):
    with warnings.catch_warnings(record=True, action="default") as shown:
        run_on_ranks(lab, "pair", lambda job: time.sleep(0))
    assert [warning.filename for warning in shown] == [__file__]


def test_a_ranks_failure_comes_with_its_traceback(lab):
    with pytest.raises(LabError, match=r"(?s)rank 1 on h5 failed.*job\.barrier\(\).*ZeroDivisionError"):
        run_on_ranks(lab, "pair", lambda job: 1 / (1 - job.rank) and job.barrier())


def test_a_long_run_reports_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(clock, "PROGRESS_EVERY_S", 0)
    with caplog.at_level(logging.INFO, PROGRESS_LOGGER), virtual() as lab, lab.temporary_tenant(4) as tenant:
        run_on_ranks(lab, tenant, timed_sum, 1_000_000)
    assert "s of virtual time" in caplog.text


def test_arguments_that_cannot_fit_in_every_rank_are_refused(lab, monkeypatch):
    monkeypatch.setattr(free_memory, "free_bytes", lambda: 10 << 20)
    with pytest.raises(SettingError, match=r"2 ranks need .* this machine has 10 MB free"):
        run_on_ranks(lab, "pair", lambda job, _: None, np.zeros(2 << 20, np.uint8))


@pytest.mark.parametrize(
    "call",
    [
        lambda lab: lab.run("pair", ["true"]),
        lambda lab: lab.exec("h1", ["true"]),
        lambda lab: lab.prompt(),
        lambda lab: run_on_ranks(lab, "pair", print, connect=False),
        lambda lab: virtual().up(detach=True),
    ],
)
def test_what_starts_a_process_is_refused(lab, call):
    with pytest.raises(LabUsageError, match="needs real processes"):
        call(lab)
