"""When a lab has offloads, and that they change nothing but the cost."""

from pathlib import Path

import pytest

from support.labs import run_python
from switchsum.experiments.ranks import run_on_ranks
from switchsum.lab import Lab, LabUsageError, offloads
from switchsum.lab import options as settings

pytestmark = pytest.mark.skipif(bool(offloads.obstacle()), reason=f"no offloads: {offloads.obstacle()}")

BURST_SETTING = Path("/proc/sys/net/ipv4/tcp_tso_rtt_log")
TRANSFERS = """
    import hashlib, json, numpy as np
    from switchsum.hostlib import connect
    with connect() as job:
        own = np.random.default_rng(job.rank).standard_normal(1_000_003, dtype=np.float32)
        arrays = [*job.alltoall([own] * job.size), job.allreduce(own.copy())]
        print(json.dumps([hashlib.sha256(array).hexdigest() for array in arrays]))
"""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"link_mbit": 0}, True),
        ({"uplink_mbit": 50}, False),
        ({"link_mbit": 50, "offloads": True}, True),
        ({"offloads": False}, False),
        ({"pcap": "captures"}, False),
    ],
)
def test_fast_links_get_offloads_unless_they_are_captured(options, expected):
    assert Lab(switch="embedded", **options)._settings.offloads is expected


def test_a_machine_that_cannot_have_them_does_without_or_says_why(monkeypatch):
    with pytest.raises(LabUsageError, match="capture"):
        Lab(switch="embedded", pcap="captures", offloads=True)
    monkeypatch.setattr(offloads, "LEAST_KERNEL", (99, 0))
    assert not Lab(switch="embedded")._settings.offloads
    with pytest.raises(LabUsageError, match=r"Linux 99\.0"):
        Lab(switch="embedded", offloads=True)


def test_bmv2_has_none(monkeypatch):
    monkeypatch.setattr(settings, "choose_switch", lambda switch: switch)
    assert not Lab(switch="bmv2", link_mbit=0)._settings.offloads
    with pytest.raises(LabUsageError, match="BMv2"):
        Lab(switch="bmv2", offloads=True)


@pytest.mark.full
def test_sums_and_flows_are_the_same_in_fewer_buffers():
    digests, frames_a_buffer = {}, {}
    for on in (True, False):
        with Lab(switch="embedded", link_mbit=0, loss=0.2, offloads=on) as lab:
            with lab.temporary_tenant(hosts=["h1", "h5"]) as tenant:
                digests[on] = run_python(lab, tenant, TRANSFERS)
            links = {(link["source"], link["target"]): link for link in lab.controller.counters()["links"]}
            frames_a_buffer[on] = (
                links["h1", "leaf1"]["packets"] / lab.counters()["links"]["h1"]["leaf1"]["packets"]
            )
    assert digests[True] == digests[False] and digests[True][0] == digests[True][1]
    assert frames_a_buffer[False] <= 1 < frames_a_buffer[True]


@pytest.mark.full
@pytest.mark.skipif(not BURST_SETTING.exists(), reason="this kernel gives all connections equal bursts")
@pytest.mark.parametrize(("link_mbit", "equal"), [(50, True), (0, False)])
def test_connections_get_equal_bursts_on_a_slow_host_link(link_mbit, equal):
    with Lab(switch="embedded", link_mbit=link_mbit) as lab, lab.temporary_tenant(hosts=["h1"]) as tenant:
        assert run_on_ranks(lab, tenant, lambda job: int(BURST_SETTING.read_text()) == 0) == [equal]
