"""How many fragments a rank may have in flight."""

import math

from switchsum.hostlib.description import CONGESTION_CONTROLS, JobDescription
from switchsum.hostlib.protocol import wire
from switchsum.hostlib.protocol.feedback import WindowFeedback
from switchsum.hostlib.protocol.timers import Floors

FIRST_WINDOW = 4
SMALLEST_LIMIT = 8
LARGEST_FLOOR = 480
ROUND_TRIPS = 3  # One to fill the fabric, and two in which to find and repair a loss meanwhile.
ROUND_TRIP_LINKS = 8
RING_WINDOWS = 8
LARGEST_LEAD = wire.RING  # In fragments, of one rank over another.
NEAREST_SHARE = 0.4  # The round trip from the server's own rack, as a share of the longest.
GROWTH_ROUND_TRIPS = 128  # From nothing to the limit, where one fragment a round trip would take longer.
CONGESTED_RESENDS = 6  # Fewer at once say nothing of congestion, however small the window.
KEPT_ON_A_MARK = 0.8  # The share that RFC 8511 recommends.
TARGET_ROUND_TRIPS, DELAY_GAIN = 2, 0.8


def window_limit(description: JobDescription, floors: Floors, beside_server: bool = False) -> int:
    """No switch sees the queue on a rank's own link, so the window itself has to keep that one short."""
    packet_s = description.packet_s(description.link_mbit)
    if not packet_s:
        return min(LARGEST_LEAD, LARGEST_FLOOR * (1 + round(description.delay_s / floors.window_s)))
    # Each link holds a packet while it sends it. In a lab, a slow one counts no more than the others.
    held = (description.round_trip_s - description.delay_s) / packet_s
    held = min(held, ROUND_TRIP_LINKS) if floors.window_s else held
    floor, in_cables = min(LARGEST_FLOOR, floors.window_s / packet_s), description.delay_s / packet_s
    wanted = max(SMALLEST_LIMIT, int(max(floor, ROUND_TRIPS * held) + ROUND_TRIPS * in_cables))
    return min(wanted, _leaf_limit(in_cables + held, beside_server))


def _leaf_limit(in_flight: float, beside_server: bool) -> int:
    """A rank that leads another by a leaf's whole ring overwrites the records of sums that are under way.

    While its link is busy, even a rank beside the server has nearly half of `in_flight` past the leaf, so its
    lead is that much less than its window. A window too small to keep the link busy leaves in bursts, so
    there it is one ring, and two for the ranks that are twice as far.
    """
    widened = int(LARGEST_LEAD + NEAREST_SHARE * in_flight)
    return widened if widened >= in_flight else LARGEST_LEAD * (1 if beside_server else 2)


def first_window(description: JobDescription) -> int:
    """What the cables hold, so that a long or fast fabric is busy from the first round trip on."""
    packet_s = description.slowest_packet_s
    return max(FIRST_WINDOW, int(description.delay_s / packet_s) if packet_s else 0)


def ring_size(description: JobDescription) -> int:
    """How far a run's newest fragment may be ahead of its oldest unanswered one: a power of two."""
    wanted = RING_WINDOWS * window_limit(description, Floors()) if description.link_mbit else 0
    return max(wire.RING, 1 << (wanted - 1).bit_length())


def _held(feedback: WindowFeedback) -> float:
    """The fragments that the slowest link sends in a round trip with no queue."""
    return feedback.base_round_trip_s / feedback.packet_s if feedback.packet_s else math.inf


class CongestionControl:
    """Subclass this and override `update`. The library keeps `window` and `limit`, both in fragments."""

    def __init__(self, limit: int, first: int = FIRST_WINDOW) -> None:
        self.limit = limit
        self.window = float(min(first, limit))

    def update(self, feedback: WindowFeedback) -> float:
        """Return the new window. This is called when results arrive, and when fragments count as lost."""
        raise NotImplementedError("a congestion control must define update(self, feedback)")

    def resize(self, limit: int) -> None:
        self.limit, self.window = limit, min(self.window, limit)

    def restart(self) -> None:
        """Nothing is in flight, so the other ranks may not have begun."""
        self.window = min(self.window, LARGEST_LEAD)


class FixedWindow(CongestionControl):
    """No congestion control: the baseline."""

    def __init__(self, limit: int, first: int = FIRST_WINDOW) -> None:
        super().__init__(limit, limit)

    def update(self, feedback: WindowFeedback) -> float:
        return self.limit

    def resize(self, limit: int) -> None:
        self.limit, self.window = limit, float(limit)

    def restart(self) -> None:
        pass


class Aimd(CongestionControl):
    """Doubles each round trip until the first congestion, then adds one; halves at most once a window."""

    def __init__(self, limit: int, first: int = FIRST_WINDOW) -> None:
        super().__init__(limit, first)
        self._threshold = math.inf  # It doubles up to here.
        self._answered_below = 0

    def restart(self) -> None:
        if self.window > LARGEST_LEAD:
            self._threshold, self.window = max(self._threshold, self.window), LARGEST_LEAD

    def update(self, feedback: WindowFeedback) -> float:
        if feedback.marked or (feedback.lost and self._overflows(feedback)):
            if feedback.fragment < self._answered_below:
                return self.window
            self._answered_below = feedback.next_fragment
            return self._cut(self._kept(feedback))
        return self._grown(feedback)

    def _kept(self, feedback: WindowFeedback) -> float:
        return 0.5

    def _overflows(self, feedback: WindowFeedback) -> bool:
        """Scattered losses are a bad link, which a smaller window would not mend."""
        return feedback.resending >= max(CONGESTED_RESENDS, self.window / 2)

    def _cut(self, kept: float) -> float:
        self._threshold = max(1.0, kept * self.window)
        return self._threshold

    def _grown(self, feedback: WindowFeedback) -> float:
        window, limit = self.window, self.limit
        if window >= limit or not feedback.window_full:
            return window
        if window < self._threshold:
            return min(limit, self._threshold, window + feedback.delivered)
        return min(limit, window + feedback.delivered * self._step(feedback) / window)

    def _step(self, feedback: WindowFeedback) -> float:
        """Fragments a round trip. The limit follows the rank's own link, which need not be the slowest."""
        return max(1.0, min(self.limit, ROUND_TRIPS * _held(feedback)) / GROWTH_ROUND_TRIPS)


class Abe(Aimd):
    """Alternative Backoff with ECN (RFC 8511): a mark comes while the queue is short, so it cuts less.

    A sum is marked by any of the many queues that its parts cross. Halving for one would empty the others.
    It still halves while sums spill, since each fragment too many then puts several packets into the queue.
    """

    _spilled = False  # Since the last cut.

    def update(self, feedback: WindowFeedback) -> float:
        self._spilled |= feedback.spilled
        return super().update(feedback)

    def _grown(self, feedback: WindowFeedback) -> float:
        """Where the limit is too wide for the slowest link, doubling ends as soon as a queue shows.

        A mark would end it a round trip later, with the tenant that began first at twice the others' window.
        """
        held = _held(feedback)
        if feedback.round_trip_s > feedback.base_round_trip_s and self.limit > ROUND_TRIPS * held + 1:
            self._threshold = min(self._threshold, max(self.window, held))
        return super()._grown(feedback)

    def _kept(self, feedback: WindowFeedback) -> float:
        spilled, self._spilled = self._spilled, False
        doubling = self.window < self._threshold  # It may be at twice what the path holds.
        return KEPT_ON_A_MARK if feedback.marked and not doubling and not spilled else 0.5


class DelayTarget(Aimd):
    """Ignores marks. Once a round trip, it cuts the window by how far that trip was over a target."""

    def __init__(self, limit: int, first: int = FIRST_WINDOW) -> None:
        super().__init__(limit, first)
        self._round_trip_s = 0.0
        self._cut_at = -math.inf

    def update(self, feedback: WindowFeedback) -> float:
        trip_s = self._round_trip_s = feedback.round_trip_s or self._round_trip_s
        target_s = TARGET_ROUND_TRIPS * feedback.base_round_trip_s
        overflows = feedback.lost and self._overflows(feedback)
        if not overflows and trip_s <= target_s:
            return self._grown(feedback)
        if feedback.now - trip_s < self._cut_at:  # That packet left before the last cut.
            return self.window
        self._cut_at = feedback.now
        return self._cut(0.5 if overflows else max(0.5, 1 - DELAY_GAIN * (1 - target_s / trip_s)))


CONTROLS: dict[str, type[CongestionControl]] = dict(
    zip(CONGESTION_CONTROLS, (Abe, Aimd, DelayTarget, FixedWindow), strict=True)
)
