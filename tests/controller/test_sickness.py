"""Verdicts from counters, and the paths that follow from rates and verdicts."""

import dataclasses
import itertools
import math
import random
from collections import Counter

import pytest

from switchsum import topologies
from switchsum.cli.top import combine, render
from switchsum.controller.plan import admission, sickness
from switchsum.controller.plan.counters import port_counters
from switchsum.controller.plan.descriptions import describe
from switchsum.controller.plan.entries import action, key
from switchsum.controller.plan.fabric import Fabric
from switchsum.controller.plan.link_state import LossVerdict
from switchsum.controller.plan.probes import FRAME, ProbeTimer
from switchsum.controller.plan.sickness import LinkCounts, LossFinder, LossWatch
from switchsum.controller.plan.tables import wanted_entries
from switchsum.hostlib.description import take_turns
from switchsum.p4src import layout

FOUR_RACKS = topologies.load("four-racks")


class CountedLink:
    """A link's counters, and a watch that reads them once a round."""

    def __init__(self, seed=0):
        self.watch, self.draw = LossWatch(), random.Random(seed)
        self.rounds = self.sent = self.received = self.crowded = 0

    def round(self, frames=100, loss=0.0, *, dropped=0, late=0, skew=0, flight_s=0.0):
        lost = sum(self.draw.random() < loss / 100 for _ in range(frames)) if loss else 0
        self.sent += frames + dropped
        self.received += frames - lost
        self.crowded += dropped
        self.rounds += 1
        # While the two readings are taken, `skew` more frames cross.
        first, second = (
            LinkCounts(
                self.sent + self.draw.randint(*span),
                self.received - late + self.draw.randint(*span),
                self.crowded,
            )
            for span in ((0, skew), (skew, 2 * skew))
        )
        self.watch.take(0.2 * self.rounds, first, second, flight_s)
        return self.watch.verdict.sick

    def rounds_until(self, sick, **traffic):
        return next(count for count in range(1, 200) if self.round(**traffic) == sick)


@pytest.mark.parametrize("loss", [5, 30, 60])
@pytest.mark.parametrize("seed", range(3))
def test_loss_is_found_within_two_seconds_and_measured(loss, seed):
    link = CountedLink(seed)
    link.round()
    assert link.rounds_until(True, loss=loss, skew=2) <= 10
    assert all(link.round(loss=loss, skew=2) for _ in range(40))
    assert link.watch.verdict.percent == pytest.approx(loss, rel=0.25)


def test_a_link_that_only_probes_cross_stays_sick_until_it_is_clean_and_is_trusted_less_after_a_relapse():
    link, probes = CountedLink(), 2 * sickness.ROUND_TICKS * (1 + sickness.LINK_PROBES)
    link.rounds_until(True, loss=5)
    assert all(link.round(probes, loss=3) for _ in range(1000)) and link.watch.wants_probes
    first = link.rounds_until(False, frames=probes)
    assert not any(link.round() for _ in range(5)) and not link.watch.wants_probes
    link.rounds_until(True, loss=30)
    assert first <= 17 < link.rounds_until(False, frames=probes) <= 34


@pytest.mark.parametrize(
    "traffic",
    [
        pytest.param(lambda n, draw: {"dropped": draw.randrange(50)}, id="a queue that overflows"),
        pytest.param(lambda n, draw: {"late": draw.randrange(80) * (n % 3 > 0)}, id="a switch that stalls"),
        pytest.param(lambda n, draw: {"skew": 20}, id="slow readings"),
        pytest.param(
            lambda n, draw: {"loss": {0: 50, 1: 100, 2: 100, 3: 50}.get(n % 40, 0)}, id="short cuts"
        ),
        pytest.param(lambda n, draw: {"loss": 0.1, "frames": 500}, id="a little loss"),
        pytest.param(lambda n, draw: {"late": min(500, 100 * n), "flight_s": 1.0}, id="a long cable fills"),
    ],
)
def test_what_is_no_sickness(traffic):
    link = CountedLink()
    assert not any(link.round(**traffic(number, link.draw)) for number in range(200))


def test_a_switch_that_restarts_has_lost_nothing():
    link = CountedLink()
    for _ in range(10):
        assert not any(link.round() for _ in range(3))
        link.received = 0


def test_the_finder_reads_neither_the_injected_loss_nor_its_counters():
    asked = set()

    def read(cells):
        asked.update(name for own in cells.values() for name, _ in own)
        return {switch: dict.fromkeys(own, (0, 0)) for switch, own in cells.items()}

    fabric = Fabric.of(FOUR_RACKS, link_mbit=50, loss=60)
    finder = LossFinder(fabric, read)
    assert not any(finder.judge(fabric, 0.2 * number) for number in range(10))
    assert asked == {"sent", "received", "crowded"}


def sick_after_rounds(missing_at, trip_at):
    """Each uplink carries 200 frames a round. Both functions take the round's number."""
    fabric, number = Fabric.of(FOUR_RACKS), 0

    def read(cells):
        counts = {"sent": 100 * number, "received": 100 * number - missing_at(number) // 2, "crowded": 0}
        return {switch: {cell: (counts[cell[0]], 0) for cell in own} for switch, own in cells.items()}

    finder = LossFinder(fabric, read, lambda *_: trip_at(number))
    for number in range(40):
        if any(verdict.sick for verdict in finder.judge(fabric, 0.2 * number).values()):
            return number
    return None


@pytest.mark.parametrize("growth", [4, 20, 60])
def test_frames_that_a_busy_switch_has_yet_to_read_are_not_lost(growth):
    def unread(number):
        return growth * max(0, number - 5)

    assert sick_after_rounds(unread, lambda _: 0.002) < 20
    assert sick_after_rounds(unread, lambda number: 0.002 + 2 * unread(number - 1) / 1000) is None


def test_a_probe_is_timed_by_its_number_and_one_slow_trip_does_not_count():
    now = 0.0
    timer = ProbeTimer(lambda: now)
    first, now = timer.next_frame(), 0.1
    second, now = timer.next_frame(), 0.35
    timer.hear("leaf1", 1, FRAME)
    assert timer.trip_s("leaf1", 1) == 0
    timer.hear("leaf1", 1, first)
    now = 0.5
    timer.hear("leaf1", 1, second)
    assert (timer.trip_s("leaf1", 1), timer.trip_s("leaf1", 2)) == (0.35, 0)
    timer.hear("leaf1", 1, timer.next_frame())
    assert timer.trip_s("leaf1", 1) == 0


@pytest.mark.parametrize(
    ("weights", "most", "shares"),
    [
        ((50, 50, 50), 32, [1, 1, 1]),
        ((50, 25, 50), 32, [2, 1, 2]),
        ((5, 50, 50), 32, [1, 10, 10]),
        ((5, 50, 50), 16, [0, 1, 1]),
        ((math.inf, 5, math.inf), 32, [1, 0, 1]),
        ((0, 7), 32, [0, 1]),
    ],
)
def test_turns_follow_weights(weights, most, shares):
    assert [take_turns(weights, most).count(path) for path in range(len(weights))] == shares


def test_no_cycle_of_that_length_carries_more():
    def rate(weights, counts):
        return sum(counts) * min(w / count for w, count in zip(weights, counts, strict=True) if count)

    draw = random.Random(0)
    cycles = [counts for counts in itertools.product(range(9), repeat=3) if 0 < sum(counts) <= 8]
    for _ in range(30):
        weights = tuple(draw.uniform(1, 100) for _ in range(3))
        found = [take_turns(weights, 8).count(path) for path in range(3)]
        assert 1.01 * rate(weights, found) >= max(rate(weights, counts) for counts in cycles)


def uneven(*links):
    """Each of leaf2's uplinks as its rate, and the loss for which it is sick."""
    fabric = Fabric.of(FOUR_RACKS, link_mbit=50)
    state = fabric.links["leaf2", "spine1"]
    return fabric.with_links(
        {
            ("leaf2", f"spine{n}"): dataclasses.replace(state, mbit=mbit, verdict=LossVerdict(loss > 0, loss))
            for n, (mbit, loss) in enumerate(links, 1)
        }
    )


@pytest.mark.parametrize(
    ("links", "shares"),
    [
        ([(25, 0), (50, 0), (50, 0)], [1, 2, 2]),
        ([(50, 5), (50, 0), (50, 0)], [0, 1, 1]),
        ([(0, 5), (0, 0), (0, 0)], [0, 1, 1]),
        ([(50, 4), (50, 5), (50, 7)], [1, 1, 1]),
        ([(50, 60), (50, 5), (50, 30)], [0, 1, 0]),
        ([(50, 5), (5, 0), (50, 60)], [10, 1, 0]),
    ],
)
def test_tables_ports_and_trees_agree_on_each_spines_share(links, shares):
    fabric = uneven(*links)
    tenant = admission.place(admission.Request("t", hosts=["h1", "h5"]), FOUR_RACKS, [], 8, 0, "a")
    job, leaf = describe(fabric, tenant), wanted_entries(fabric, [tenant], {})["leaf2"]
    paths, salt = job.route("leaf2", "leaf1").paths, fabric.salt("leaf2", "leaf1")
    wanted = Counter({f"spine{n}": share for n, share in enumerate(shares, 1)})
    assert Counter(path.spine for path in paths) == wanted
    assert Counter(spine for (_, spine), _ in fabric.trees("leaf1", tenant.leaves)) == wanted
    assert len(job.result_ports) == sum(shares)
    back = fabric.turns_between("leaf1", "leaf2")
    for path in paths:
        flows = [(layout.PROTOCOL_TCP, port, job.flow_port) for port in path.flow_ports]
        for flow in [*flows, (layout.PROTOCOL_UDP, path.gradient_port, job.server_port)]:
            output = leaf[key("paths", group=0, index=layout.path_index(salt, *flow, len(paths)))]
            assert output == action("output", port=FOUR_RACKS.link("leaf2", path.spine).a_port)
        for protocol, port, target in flows:
            turn = layout.path_index(fabric.salt("leaf1", "leaf2"), protocol, target, port, len(back))
            assert wanted[back[turn]] == max(shares)


def test_top_names_a_sick_link_and_the_reason():
    counters = port_counters(uneven((50, 30)), {}) | {"time_s": 0, "tenants": {}, "unreachable": []}
    lines = render(combine(counters, counters, None), 80, 24)
    assert lines[0] == "leaf2 - spine1 is sick: it loses about 30% of its frames."
    assert [line.split()[:2] for line in lines[1:] if "sick" in line] == [
        ["leaf2", "spine1"],
        ["spine1", "leaf2"],
    ]
