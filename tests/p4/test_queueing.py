"""The program behind a real queue, on a clock that the test sets."""

import dataclasses

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.packet import Padding

from support.bench import ETHERNET, SERVER, SERVER_PORT, fabric_entries, tenant_entries
from support.frames import frame
from switchsum import p4src
from switchsum.controller.plan.entries import MULTICAST
from switchsum.controller.plan.fabric import Fabric
from switchsum.controller.plan.tables import wanted_entries
from switchsum.controller.switches.schema import schema_of
from switchsum.hostlib.protocol import wire
from switchsum.softswitch import Pipeline
from switchsum.topologies import leaf_spine


def switch_with(entries):
    program = p4src.load()
    switch, p4info = Pipeline(program.json_path), schema_of(program.p4info_path, program.cookie).p4info
    fields = {table.preamble.name: [f.name for f in table.match_fields] for table in p4info.tables}
    parameters = {action.preamble.name: [p.name for p in action.params] for action in p4info.actions}
    for name, call in entries.items():
        if name.table != MULTICAST:
            match = [dict(name.match)[field] for field in fields[name.table]]
            switch.add_entry(
                name.table, match, call.name, [dict(call.parameters)[p] for p in parameters[call.name]]
            )
    return switch


@pytest.mark.parametrize(("mark_kb", "unmarked"), [(0, 1), (5, 6), (11.5, 12)])
def test_the_first_mark_comes_at_the_threshold_that_was_set(mark_kb, unmarked):
    fabric = Fabric.of(leaf_spine(1, 0, 3), link_mbit=80, queue_kb=20, mark_kb=mark_kb)
    switch = switch_with(wanted_entries(fabric, [], {})["leaf1"])
    switch.ports[SERVER_PORT].configure(mbit=80, buffer_bytes=fabric.buffer_bytes(("srv1", "leaf1")))
    packet = bytes(ETHERNET / IP(dst=SERVER, src="10.1.0.1", tos=2) / UDP() / bytes(1024 - 42))
    for start_us in (0, 10_000):  # The queue has drained by the second burst.
        left = [out for _ in range(30) for out in switch.advance(start_us, (1, packet))]
        left += switch.advance(start_us + 9000)
        # One is on the wire, and the buffer holds twenty.
        assert [data[15] for _, _, data in left] == [2] * unmarked + [3] * (21 - unmarked)
    assert switch.counters("port_marks", SERVER_PORT, 1)[0][0] == 2 * (21 - unmarked)
    assert switch.counters("crowded", SERVER_PORT, 1)[0][0] == 2 * (21 - 5)  # Five fill a quarter of it.


def test_every_way_of_losing_a_slot_is_counted():
    def held_after(port, **fields):
        switch.push(port, bytes(frame(**fields)))
        claimed, released = (switch.counters(name, 1, 2) for name in ("claimed", "released"))
        return [taken[0] - given[0] for taken, given in zip(claimed, released, strict=True)]

    tenants = tenant_entries(1, 0b11, pool=range(1), lifetime_us=100) | tenant_entries(
        2, pool=range(1), lifetime_us=100
    )
    switch = switch_with(fabric_entries() | tenants)
    assert held_after(1, fragment=0, bitmap=1) == [1, 0]
    assert held_after(2, fragment=0, bitmap=2) == [0, 0]  # Its sum left.
    assert held_after(1, fragment=1, bitmap=1) == [1, 0]
    assert held_after(SERVER_PORT, fragment=1, kind=wire.REPLY, dst="10.1.0.1") == [0, 0]
    assert held_after(1, fragment=2, bitmap=1) == [1, 0]
    assert held_after(1, fragment=0, bitmap=1, run=99) == [1, 0]  # Another run took it over.
    switch.now_us = 101
    assert held_after(1, fragment=0, bitmap=1, tenant=2) == [0, 1]


SACK = [("Timestamp", (1, 2)), ("NOP", None), ("NOP", None), ("SAck", (1, 2, 3, 4, 5, 6))]


@pytest.mark.parametrize(
    ("segment", "ack_priority", "overtakes"),
    [
        (TCP(flags="A"), 1, True),
        (TCP(flags="AE", options=SACK), 7, True),
        (TCP(flags="A") / Padding(bytes(6)), 1, True),
        (TCP(flags="SAE"), 1, True),
        (TCP(flags="A"), 0, False),
        (TCP(flags="A") / b"x", 1, False),
        (TCP(flags="A") / bytes(256), 1, False),
        *((TCP(flags=flags), 1, False) for flags in ("AF", "AR", "S")),
        (UDP() / bytes(TCP(flags="A"))[8:], 1, False),
        (TCP(dport=0x5203, flags="A") / bytes(256), 1, True),
        (TCP(sport=0x527F, flags="AF"), 1, True),
        (TCP(dport=0x5203, flags="A") / bytes(256), 0, False),
        (TCP(dport=0x5403, flags="A") / bytes(256), 1, False),
        (UDP(sport=0x5203, dport=9) / bytes(256), 1, False),
    ],
    ids=lambda value: getattr(value, "summary", value.__str__)(),
)
def test_only_bare_acknowledgements_and_control_connections_overtake_data(segment, ack_priority, overtakes):
    fabric = dataclasses.replace(Fabric.of(leaf_spine(1, 0, 3), link_mbit=80), ack_priority=ack_priority)
    switch = switch_with(wanted_entries(fabric, [], {})["leaf1"])
    switch.ports[SERVER_PORT].configure(mbit=80)
    to_server = ETHERNET / IP(dst=SERVER, src="10.1.0.1")
    packets = [*[to_server / TCP(flags="A") / bytes(1000)] * 3, to_server / segment]
    left = [out for packet in packets for out in switch.advance(0, (1, bytes(packet)))]
    left += switch.advance(9000)
    assert [len(data) for _, _, data in left].index(len(packets[-1])) == (1 if overtakes else 3)
