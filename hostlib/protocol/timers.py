"""How long a rank waits before it takes a fragment for lost. The times follow from the round trip."""

from __future__ import annotations

import math
from dataclasses import dataclass

from switchsum.hostlib.description import JobDescription

SAMPLE_CAP = 8  # In multiples of the shortest recent round trip.

# In round trips of the empty fabric.
FIRST_TIMEOUT, LONGEST_TIMEOUT, LONGEST_REORDERING, LOSS_MEMORY, LOSSY_REORDERING = 8, 50, 4, 1000, 0.25

# In packet times on the slowest link. Each of several hops lets six packets queue before it marks one,
# and a shaper's burst makes the shortest round trip look far shorter than any under load.
CALM_TIMEOUT_PACKETS, CALM_REORDERING_PACKETS, SHORTEST_PACKETS = 48, 16, 2

LONGEST_BACKOFF_S = 0.4  # However long an outage lasts, its end is noticed within this.


@dataclass(frozen=True)
class Floors:
    """What a driver knows of its machine: the least that each time may be, whatever the fabric.

    *Calm* is while nothing is being lost, when a late result nearly always means a busy process.
    """

    window_s: float = 0.0  # The pause in which a process may not run, which its window must outlast.
    first_timeout_s: float = 0.0
    calm_timeout_s: float = 0.0
    lossy_timeout_s: float = 0.0
    longest_timeout_s: float = 0.0  # The switches' slot lifetime is several times this.
    calm_reordering_s: float = 0.0
    lossy_reordering_s: float = 0.0
    longest_reordering_s: float = 0.0
    loss_memory_s: float = 0.0


BUSY_MACHINE = Floors(0.012, 0.5, 0.2, 0.008, 1.0, 0.03, 0.001, 0.25, 10.0)


class Timers:
    """Estimates of the round trip, and of how far results overtake one another."""

    def __init__(self, floors: Floors = BUSY_MACHINE) -> None:
        self._floors = floors
        self.packet_s = 0.0  # A full packet's time on the slowest link, where that is known.
        self._empty_s = 0.0  # The round trip of the empty fabric, likewise.
        self.base_s = floors.window_s / 2  # The same, with what a busy machine mostly adds.
        self.round_trip_s = 0.0
        self._deviation_s = 0.0
        self._shortest_s = math.inf
        self._reordering_s = 0.0
        self._lossy_until = -math.inf

    def follow(self, description: JobDescription) -> None:
        self.packet_s, self._empty_s = description.slowest_packet_s, description.round_trip_s
        self.base_s = self._empty_s + self._floors.window_s / 2

    def sample(self, elapsed_s: float) -> None:
        """The newest fragment of a batch was answered with no resend by any rank."""
        # A sample includes the other ranks' stalls and recovery. Uncapped, each rank's timer would feed
        # the others' until all had grown to the limit. The minimum drifts up, to follow a lasting change.
        self._shortest_s = min(self._shortest_s * 1.02 + self._floors.lossy_reordering_s / 1000, elapsed_s)
        elapsed_s = min(elapsed_s, SAMPLE_CAP * max(self._shortest_s, SHORTEST_PACKETS * self.packet_s))
        if not self.round_trip_s:
            self.round_trip_s, self._deviation_s = elapsed_s, elapsed_s / 2
        self._deviation_s += (abs(elapsed_s - self.round_trip_s) - self._deviation_s) / 4
        self.round_trip_s += (elapsed_s - self.round_trip_s) / 8
        self._reordering_s *= 0.99

    def saw_reordering(self, late_s: float) -> None:
        """An original was answered this long after a later one."""
        self._reordering_s = min(self._longest_reordering_s(), max(self._reordering_s, 1.5 * late_s))

    def saw_loss(self, now: float) -> None:
        self._lossy_until = now + max(self._floors.loss_memory_s, LOSS_MEMORY * self._empty_s)

    def lossy(self, now: float) -> bool:
        return now < self._lossy_until

    def reordering_s(self, now: float) -> float:
        """How long after being overtaken a fragment counts as lost."""
        least_s = max(self._reordering_s, LOSSY_REORDERING * self._empty_s)
        if self.lossy(now):
            return max(least_s, self._floors.lossy_reordering_s)
        queued_s = min(self._longest_reordering_s(), CALM_REORDERING_PACKETS * self.packet_s)
        return max(least_s, self._floors.calm_reordering_s, queued_s)

    def timeout_s(self, now: float, failures: int) -> float:
        """How long to wait with no result at all, after so many probes in vain."""
        floors, lossy = self._floors, self.lossy(now)
        if self.round_trip_s:
            calm_s = max(floors.calm_timeout_s, CALM_TIMEOUT_PACKETS * self.packet_s)
            expected_s = self.round_trip_s + max(4 * self._deviation_s, self._empty_s)
            longest_s = max(floors.longest_timeout_s, LONGEST_TIMEOUT * self._empty_s)
            base_s = min(longest_s, max(floors.lossy_timeout_s if lossy else calm_s, expected_s))
        else:
            base_s = max(
                floors.calm_timeout_s if lossy else floors.first_timeout_s, FIRST_TIMEOUT * self._empty_s
            )
        return max(base_s, min(LONGEST_BACKOFF_S, base_s * 2 ** min(failures, 32))) if failures else base_s

    def _longest_reordering_s(self) -> float:
        return max(self._floors.longest_reordering_s, LONGEST_REORDERING * self._empty_s)
