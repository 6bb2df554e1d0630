"""A port's queue against arithmetic, on a clock that the test sets."""

import json
import struct

import pytest

from support.bmv2_json import call, field, program
from switchsum.softswitch import Pipeline, shared_ports

SEEN = ("enq_qdepth", "deq_qdepth", "deq_timedelta", "enq_timestamp", "egress_global_timestamp")
HEADER = struct.Struct("!BB5I")  # A priority, a name, and what egress saw.


def reporting_program():
    """Ingress takes the priority from the frame, and egress writes the queue's fields into it."""
    fields = [["priority", 8], ["name", 8], *([name, 32] for name in SEEN)]
    document = json.loads(
        program(fields, [call("assign", field("priority", "standard_metadata"), field("priority"))])
    )
    document["header_types"][0]["fields"] += [["priority", 3], *([name, 32] for name in SEEN)]
    document["field_aliases"] = [
        [f"{group}.{name}", ["standard_metadata", name]]
        for group in ("intrinsic_metadata", "queueing_metadata")
        for name in ("priority", *SEEN)
    ]
    copies = [call("assign", field(name), field(name, "standard_metadata")) for name in SEEN]
    document["actions"].append({"name": "b", "id": 1, "runtime_data": [], "primitives": copies})
    table = document["pipelines"][0]["tables"][0]
    default = table["default_entry"] | {"action_id": 1}
    egress = table | {"name": "u", "action_ids": [1], "next_tables": {"b": None}, "default_entry": default}
    document["pipelines"][1] |= {"init_table": "u", "tables": [egress]}
    return json.dumps(document).encode()


def play(arrivals, seed=0, **settings):
    """Play 1,000-byte frames, each (µs, priority). Returns the port, and each one's name, time and view."""
    switch = Pipeline(reporting_program(), seed=seed)
    switch.ports[0].configure(**settings)
    left = []
    for name, (at_us, priority) in enumerate(arrivals):
        left += switch.advance(at_us, (1, HEADER.pack(priority, name % 256, *[0] * 5).ljust(1000)))
    left += switch.advance(10**9)
    rows = [(HEADER.unpack_from(frame), due_us) for due_us, _, frame in left]
    port = type(switch.ports[0]).from_buffer_copy(switch.ports[0])
    return port, [
        {"name": row[1], "due_us": due, **dict(zip(SEEN, row[2:], strict=True))} for row, due in rows
    ]


def column(frames, name):
    return [frame[name] for frame in frames]


def test_frames_leave_at_the_rate_and_arrive_a_delay_later():
    port, frames = play([(0, 0), (0, 0), (150, 0), (150, 0), (5000, 0)], mbit=80, delay_us=7)
    assert column(frames, "due_us") == [107, 207, 307, 407, 5107]
    assert column(frames, "enq_timestamp") == [0, 0, 150, 150, 5000]
    assert column(frames, "egress_global_timestamp") == [0, 100, 200, 300, 5000]
    assert column(frames, "deq_timedelta") == [0, 100, 50, 150, 0]
    assert (port.sent_packets, port.sent_bytes, port.depth_bytes) == (5, 5000, 0)


def test_depths_follow_the_backlog():
    port, frames = play([(0, 0)] * 5, mbit=80)
    assert column(frames, "enq_qdepth") == [0, 0, 1, 2, 3]
    assert column(frames, "deq_qdepth") == [0, 3, 2, 1, 0]
    assert port.peak_bytes == 4000


def test_a_full_buffer_drops_the_tail_until_it_has_room():
    port, frames = play([(0, 0)] * 6 + [(100, 0)] * 2, mbit=80, buffer_bytes=3000)
    assert column(frames, "name") == [0, 1, 2, 3, 6]
    assert (port.dropped, port.peak_bytes) == (3, 3000)


def test_a_higher_priority_overtakes_but_never_interrupts_and_has_its_own_room():
    _, frames = play([(0, 0), (1, 0), (2, 0), (3, 0), (4, 3), (5, 7), (250, 7)], mbit=80, buffer_bytes=2000)
    assert column(frames, "name") == [0, 5, 4, 6, 1, 2]
    assert column(frames, "due_us") == [100, 200, 300, 400, 500, 600]


@pytest.mark.parametrize("mbit", [0.01, 3, 400_000, 999_983])
def test_no_rate_drifts_by_rounding(mbit):
    _, frames = play([(0, 0)] * 400, mbit=mbit)
    assert frames[-1]["due_us"] == pytest.approx(400 * 8000 / mbit, abs=2e-6)


def test_a_train_leaves_early_but_keeps_the_rate_and_its_place_in_the_buffer():
    port, frames = play([(0, 0)] * 10, mbit=80, train_bytes=2500, buffer_bytes=6000)
    assert column(frames, "due_us") == [0, 0, 0, 300, 400, 500, 600]
    assert column(frames, "egress_global_timestamp") == [0, 100, 200, 300, 400, 500, 600]
    assert column(frames, "enq_qdepth") == [0, 0, 1, 2, 3, 4, 5]
    assert (port.dropped, port.peak_bytes) == (3, 6000)


def test_a_long_train_is_topped_up_when_half_of_it_is_due():
    switch = Pipeline(reporting_program())
    switch.ports[0].configure(mbit=80, train_bytes=200_000)
    assert sum(len(switch.advance(0, (1, bytes(1000)))) for _ in range(400)) == 200
    assert [len(switch.advance(at_us)) for at_us in (9_999, 10_000, 19_999, 20_000)] == [0, 100, 0, 100]


def test_a_backlog_shorter_than_a_step_leaves_as_soon_as_the_train_has_room_for_it():
    switch = Pipeline(reporting_program())
    switch.ports[0].configure(mbit=80, train_bytes=200_000)
    assert sum(len(switch.advance(0, (1, bytes(1000)))) for _ in range(210)) == 200
    assert [len(switch.advance(at_us)) for at_us in (999, 1000)] == [0, 10]
    assert len(switch.advance(1100, (1, bytes(1000)))) == 1


def test_loss_has_its_rate_and_follows_the_seed():
    arrivals = [(at, 0) for at in range(2000)]
    (port, first), (_, again), (_, other) = (play(arrivals, seed, loss=10) for seed in (1, 1, 2))
    assert first == again != other
    assert port.lost == 2000 - len(first) and 150 < port.lost < 250


def test_ports_in_a_file_are_shared_and_outlive_their_users(tmp_path):
    shared_ports(tmp_path / "links")[3].configure(mbit=1.5, delay_us=2)
    port = shared_ports(tmp_path / "links")[3]
    assert (port.bit_rate, port.delay_ps) == (1_500_000, 2_000_000)
