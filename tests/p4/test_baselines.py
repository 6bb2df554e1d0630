"""ATP's and SwitchML's rules for a slot, on both switches."""

from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from support.bench import RANK_PORTS, SERVER, SERVER_PORT, UPLINKS, tenant_entries
from support.frames import frame, read
from switchsum.controller.plan.entries import action, key
from switchsum.hostlib.protocol import wire
from switchsum.lab.packets import Sum


def all_ranks(bench, **fields):
    return [each for rank in range(3) for each in bench.push(rank + 1, frame(2, bitmap=1 << rank, **fields))]


def test_atp_holds_a_slot_until_the_result_passes(bench):
    bench.configure(
        tenant_entries(1, pool=range(1)), {key("baselines", tenant=1): action("keep_until_result")}
    )
    summed, spilled = [(SERVER_PORT, 0b111, 6)], [(SERVER_PORT, 1 << rank, 2) for rank in range(3)]
    assert read(all_ranks(bench, run=1, fragment=0)) == summed
    assert bench.push(1, frame(2, run=1, fragment=0)) == []  # A copy joins no sum that has left.
    assert read(bench.push(1, frame(2, run=1, fragment=0, attempt=1))) == spilled[:1]
    assert read(all_ranks(bench, run=1, fragment=1)) == spilled
    bench.push(SERVER_PORT, frame(6, run=1, fragment=0, kind=wire.RESULT, bitmap=0b111))
    assert read(all_ranks(bench, run=1, fragment=2)) == summed


def test_switchml_multicasts_the_sum_and_the_server_sees_nothing(bench):
    answer = {key("baselines", tenant=1): action("answer_here", bitmap=0b111, trees=2)}
    bench.configure(tenant_entries(1, reserved=range(1)), answer)
    for fragment, uplink in enumerate(reversed(UPLINKS)):  # Tenant 1 starts on tree 1.
        caused = all_ranks(bench, run=2, fragment=fragment)
        assert read(caused) == [(port, 0b111, 6) for port in (*RANK_PORTS, uplink)]
        for packet in (Ether(data) for _, data in caused):
            assert (packet[IP].src, packet[UDP].dport, packet[Sum].kind) == (SERVER, 0x5301, wire.RESULT)


def test_atp_moves_away_from_another_job_but_not_from_itself(bench):
    atp = {key("baselines", tenant=1): action("keep_until_result")}
    bench.configure(tenant_entries(1, pool=range(100, 164)), tenant_entries(2, pool=range(100, 164)), atp)
    for fragment in range(63):
        bench.push(1, frame(tenant=2, run=3, fragment=fragment))
    # These all want one place. Moving finds the only free slot, and then the job stays and meets itself.
    for fragment in range(0, 64 * 400, 64):
        bench.push(1, frame(run=3, fragment=fragment))
    assert bench.counters(1)["spilled_collision"] == 399
    bench.push(SERVER_PORT, *(frame(tenant=2, run=3, fragment=n, kind=wire.RESULT) for n in range(8)))
    bench.push(1, *(frame(run=3, fragment=64 * n) for n in range(400, 440)))
    assert bench.counters(1)["spilled_collision"] == 439
