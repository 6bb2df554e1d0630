"""Finds links that are up but lose frames: one end counts them as sent, and the other never as received.

A frame that is missing may only be on its way, or have met a full queue. So each round yields a number of
frames that are surely lost, and a verdict needs such loss in several rounds.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from switchsum.controller.plan.counters import Cell, Counts
from switchsum.controller.plan.fabric import Fabric, LinkName
from switchsum.controller.plan.link_state import Health, LossVerdict
from switchsum.controller.plan.weights import HARMLESS_LOSS
from switchsum.p4src import layout

ROUND_TICKS = 2  # Of the probes.
CALM_ROUNDS = 3  # While no link has lost a frame lately, counters are read once in so many.
WINDOW_ROUNDS = 30
ACCIDENTS = 2  # The worst rounds of a window, which are ignored: a short cut has two edges.
SICK_FRAMES, SICK_PERCENT = 4, 1.0  # What the other rounds must have lost.
CLEAN_FRAMES, CLEAN_ROUNDS = 600, 10  # With no loss, to be well again. At 1%, one such run in 400 is clean.
RELAPSE_ROUNDS = 300  # A link that falls sick again within so many has to stay clean twice as long.
QUIET_FRAMES = 64  # With fewer in a round, a link under suspicion needs probes to be judged by.
LINK_PROBES, FABRIC_PROBES = 8, 32  # The most extra probes in a tick.
OVERLOADED_S = 0.1  # A switch that keeps frames waiting so long may also be dropping them, unread.
DRIFT = 1.5  # A measured loss is reported again once it has changed by this factor.

Reader = Callable[[Mapping[str, list[Cell]]], Mapping[str, Counts]]  # It leaves out silent switches.


class LinkCounts(NamedTuple):
    """Frames since the switches started, in both directions together."""

    sent: int
    received: int
    crowded: int  # Sent into a queue that may have dropped them, where that queue lies behind the counter.


@dataclass
class _Round:
    time_s: float
    counts: LinkCounts
    lost: int  # A running total, from an arbitrary start.


class LossWatch:
    """Judges one link, with no clock or socket of its own."""

    def __init__(self) -> None:
        self.verdict = LossVerdict()
        self.wants_probes = False
        self._rounds: deque[_Round] = deque(maxlen=WINDOW_ROUNDS + 1)
        self._excused = 0
        self._clean_frames = self._clean_rounds = 0
        self._well_rounds, self._caution = math.inf, 1

    @property
    def calm(self) -> bool:
        rounds = self._rounds
        return len(rounds) > 1 and rounds[-1].lost == rounds[0].lost and not self.verdict.sick

    def start_over(self) -> None:
        """Forget the counts, which an outage has spoilt. A sick link still has to prove itself."""
        self._rounds.clear()
        self.wants_probes = False

    def take(self, now: float, first: LinkCounts, second: LinkCounts, flight_s: float) -> None:
        """Take one round. A frame arrives within `flight_s`, or not at all.

        Two switches cannot be read at one instant, so both are read twice, and the truth lies in between.
        """
        rounds = self._rounds
        if rounds and (first.sent < rounds[-1].counts.sent or first.received < rounds[-1].counts.received):
            self.start_over()  # A switch restarted.
        if not rounds:
            rounds.append(_Round(now, second, second.sent - first.received - self._excused))
            return
        sent, received, crowded = (new - old for new, old in zip(second, rounds[-1].counts, strict=True))
        # A link that carries nothing at all is for the probes to judge.
        self._excused += max(0, min(sent - received, crowded if received else sent))
        rounds.append(_Round(now, second, rounds[-1].lost))
        least = min(first.sent, self._sent_by(now - flight_s)) - second.received - self._excused
        most = second.sent - first.received - self._excused
        rounds[-1].lost = max(rounds[-1].lost, least)
        for earlier in rounds if rounds[-1].lost > most else ():
            earlier.lost = min(earlier.lost, most)  # They were late, behind a switch that was short of CPU.
        self._judge(received)
        self.wants_probes = sent < QUIET_FRAMES and (self.verdict.sick or rounds[-1].lost > rounds[0].lost)

    def _sent_by(self, time_s: float) -> int:
        for later, earlier in itertools.pairwise(reversed(self._rounds)):
            if earlier.time_s <= time_s and earlier.time_s < later.time_s:
                share = (time_s - earlier.time_s) / (later.time_s - earlier.time_s)
                return earlier.counts.sent + int(share * (later.counts.sent - earlier.counts.sent))
        return 0

    def _judge(self, received: int) -> None:
        rounds = self._rounds
        losses = [later.lost - earlier.lost for earlier, later in itertools.pairwise(rounds)]
        lossy = [index for index, lost in enumerate(losses) if lost]
        steady = sum(sorted(losses)[:-ACCIDENTS])
        self._well_rounds += 1
        self._clean_frames = 0 if losses[-1] else self._clean_frames + received
        self._clean_rounds = 0 if losses[-1] else self._clean_rounds + 1

        def percent(lost: int, since: int) -> float:
            return 100 * lost / max(1, lost, rounds[-1].counts.sent - rounds[since].counts.sent)

        if losses[-1] and steady >= SICK_FRAMES and percent(steady, lossy[0]) >= SICK_PERCENT:
            if not self.verdict.sick:
                self._caution = 2 if self._well_rounds < RELAPSE_ROUNDS else 1
            self.verdict = LossVerdict(True, percent(sum(losses), lossy[0]))
        elif not self.verdict.sick:
            self.verdict = LossVerdict(False, percent(sum(losses), 0))
        elif min(self._clean_frames / CLEAN_FRAMES, self._clean_rounds / CLEAN_ROUNDS) >= self._caution:
            self.verdict, self._well_rounds = LossVerdict(), 0
            for earlier in rounds:
                earlier.lost = rounds[-1].lost


class LossFinder:
    """Watches every link between two switches. Its owner calls `judge` once in `ROUND_TICKS`."""

    def __init__(
        self, fabric: Fabric, read: Reader, trip_s: Callable[[str, int], float] = lambda switch, port: 0.0
    ) -> None:
        """`trip_s` gives the probes' round trip from a port, where switches can be short of CPU."""
        self._read, self._trip_s = read, trip_s
        self._ends = {(k.a, k.b): ((k.a, k.a_port), (k.b, k.b_port)) for k in fabric.topology.uplinks}
        self._watches = {name: LossWatch() for name in self._ends}
        self._turn = 0
        self._cells: dict[str, list[Cell]] = defaultdict(list)
        for switch, port in itertools.chain(*self._ends.values()):
            self._cells[switch] += [(counter, port) for counter in LinkCounts._fields]

    def judge(self, fabric: Fabric, now: float) -> dict[LinkName, LossVerdict]:
        """Read the counters. Returns every link's verdict if `fabric` is out of date, and otherwise none."""
        self._turn += 1
        steady = all(
            watch.calm and fabric.links[name].health is Health.UP for name, watch in self._watches.items()
        )
        if steady and self._turn % CALM_ROUNDS:
            return {}
        readings = self._read(self._cells), self._read(self._cells)
        for name, watch in self._watches.items():
            state = fabric.links[name]
            cable_s = 2 * state.delay_us / 1e6
            waited_s = max(0.0, self._trip_s(*self._ends[name][0]) - cable_s)
            answered = all(at in read for read in readings for at in name)
            if state.health is not Health.UP or not answered or waited_s > OVERLOADED_S:
                watch.start_over()
                continue
            queued_s = state.mbit and fabric.buffer_bytes(name) / layout.CROWDED_PART / state.bytes_per_s
            first, second = (self._counts(name, read) for read in readings)
            watch.take(now, first, second, cable_s + queued_s + waited_s)
        found = {name: watch.verdict for name, watch in self._watches.items()}
        pairs = [(fabric.links[name].verdict, verdict) for name, verdict in found.items()]
        # A sick path is judged against the others, so their loss matters too while there is one.
        drifted = any(new.sick for _, new in pairs) and any(itertools.starmap(_drifted, pairs))
        return found if drifted or any(old.sick != new.sick for old, new in pairs) else {}

    def extra_probes(self) -> dict[LinkName, int]:
        """How many more probes each tick should send over the links that traffic does not test."""
        wanting = [name for name, watch in self._watches.items() if watch.wants_probes]
        return {name: max(1, min(LINK_PROBES, FABRIC_PROBES // len(wanting))) for name in wanting}

    def _counts(self, name: LinkName, read: Mapping[str, Counts]) -> LinkCounts:
        def total(counter: str) -> int:
            return sum(read[switch].get((counter, port), (0, 0))[0] for switch, port in self._ends[name])

        return LinkCounts(*map(total, LinkCounts._fields))


def _drifted(old: LossVerdict, new: LossVerdict) -> bool:
    low, high = sorted((old.percent, new.percent))
    return high > DRIFT * max(low, HARMLESS_LOSS)
