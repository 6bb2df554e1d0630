"""Finds dead links between switches. The lower end sends a probe up each one, and the upper end reflects it.

Time is counted in ticks whose probes were really sent, so a starved controller condemns nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Protocol

from switchsum.controller.errors import SwitchError
from switchsum.controller.plan.counters import Cell, Counts
from switchsum.controller.plan.fabric import Fabric, Health, LinkName
from switchsum.controller.plan.tables import PROBE_GROUP
from switchsum.p4src import layout
from switchsum.topologies import Link

TICK_S = 0.1
DOUBT_TICKS = 2  # After this many silent ticks a link gets extra probes, so that loss cannot pass for death.
EXTRA_PROBES = 4
DEAD_TICKS = 6
WITNESSED_DEAD_TICKS = 4  # While both switches pass the probes of other links, neither is merely busy.
BUSY_DEAD_TICKS = 40  # While other frames cross the link, its probes may only be stuck behind them.
ALIVE_TICKS = 2
READ_TIMEOUT_S = 0.25
NUMBERS = 16  # That a timed probe may have in its last byte. They are few, so that the frames can be cached.

FRAME = (b"\xff" * 6 + b"\x02" + bytes(5) + layout.ETHERTYPE_PROBE.to_bytes(2)).ljust(60, b"\0")

Received = tuple[int | None, int | None]  # Frames that the lower and the upper end took, if they say.


def _flight_ticks(delay_ms: float) -> int:
    return math.ceil(2 * delay_ms / 1000 / TICK_S)


class LinkWatch:
    """Judges one link, with no clock or socket of its own.

    `relays` says that paths between other switches may cross its lower end.
    """

    def __init__(self, health: Health = Health.UP, delay_ms: float = 0.0, relays: bool = False) -> None:
        self.health, self.relays = health, relays
        self._flight_ticks = _flight_ticks(delay_ms)
        self._excused_ticks = 0
        self._heard_ticks = 0
        self.start_over()

    @property
    def in_doubt(self) -> bool:
        return self.health is Health.UP and self._silent_ticks >= DOUBT_TICKS

    def follow(self, delay_ms: float) -> None:
        """A longer delay opens a gap between the probes, which is over once the first slow one is back."""
        before, self._flight_ticks = self._flight_ticks, _flight_ticks(delay_ms)
        if self._flight_ticks > before:
            self._excused_ticks = self._flight_ticks + 1

    def start_over(self) -> None:
        """Forget the silence so far, which a switch's absence explains."""
        self._silent_ticks = -self._flight_ticks
        self._read_tick = 0
        self._received: Received | None = None
        self._witnessed = True

    def tick(self, heard: bool, received: Callable[[], Received], witnessed: bool = False) -> None:
        """Take the outcome of one tick's probes. `received` asks both switches, and is called sparingly.

        `witnessed` says that probes came back on another link of each of its two switches.
        """
        if self._excused_ticks:
            self._excused_ticks -= 1
            if not heard:
                return
        if heard:
            self.start_over()
            self._silent_ticks = 0
            self._heard_ticks += 1
            if self._heard_ticks >= ALIVE_TICKS:
                self.health = Health.UP
            return
        self._heard_ticks = 0
        self._silent_ticks += 1
        self._witnessed &= witnessed
        # Counters are read half way to a verdict and at each chance of one.
        step = (WITNESSED_DEAD_TICKS if self._witnessed else DEAD_TICKS) // 2
        if self.health is Health.DOWN or self._silent_ticks < self._read_tick + step:
            return
        before, now = self._received, received()
        self._received, self._read_tick = now, self._silent_ticks
        if now[0] is None and not self.relays:
            self.start_over()  # A leaf that is too busy to answer may be too busy to hand probes back.
        elif before is None:
            return
        elif None in now:
            self.health = Health.ABSENT
            self.start_over()  # A switch that returns gets the full time to show its links.
        elif now == before or self._silent_ticks >= BUSY_DEAD_TICKS:
            self.health = Health.DOWN


class ProbeTimer:
    """Times the probes' round trips. They wait in line with the frames that a busy switch has yet to read."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._number = clock, 0
        self._sent_at: dict[bytes, float] = {}
        self._trips_s: dict[tuple[str, int], tuple[float, ...]] = {}

    def next_frame(self) -> bytes:
        self._number = self._number % NUMBERS + 1
        frame = FRAME[:-1] + bytes([self._number])
        self._sent_at[frame[-1:]] = self._clock()
        return frame

    def hear(self, leaf: str, port: int, frame: bytes) -> None:
        if (sent_at := self._sent_at.get(frame[-1:])) is not None:
            self._trips_s[leaf, port] = (*self._trips_s.get((leaf, port), ())[-1:], self._clock() - sent_at)

    def trip_s(self, leaf: str, port: int) -> float:
        """The shorter of the last two, since one may have been held up on its way to the controller."""
        return min(self._trips_s.get((leaf, port), ()), default=0.0)


class ProbedSwitch(Protocol):
    """What probing needs of a switch, real or simulated."""

    on_packet: Callable[[int, bytes], None]  # Takes a port, and a frame that the switch handed up.

    @property
    def connected(self) -> bool: ...

    def send(self, frame: bytes, *, port: int = 0, group: int = 0) -> None: ...

    def counters(self, cells: Iterable[Cell], timeout_s: float | None = None) -> Counts: ...


class Prober:
    """It has no clock: its owner calls `tick` once in `TICK_S`."""

    def __init__(
        self, fabric: Fabric, sessions: Mapping[str, ProbedSwitch], timer: ProbeTimer | None = None
    ) -> None:
        self._sessions, self._timer = sessions, timer
        self._watches: dict[str, dict[Link, LinkWatch]] = {}
        self._heard: set[tuple[str, int]] = set()
        self._probed: set[str] = set()  # The switches whose probes went out on the last tick.
        self.unanswered: set[str] = set()  # Those that failed the last reading of their counters.
        for link in fabric.topology.uplinks:
            state = fabric.links[link.a, link.b]
            watch = LinkWatch(state.health, state.delay_us / 1000, relays=not fabric.topology.is_leaf_spine)
            self._watches.setdefault(link.a, {})[link] = watch
            sessions[link.a].on_packet = partial(self._hear, link.a)

    def tick(
        self, fabric: Fabric | None = None, extra: Mapping[LinkName, int] | None = None
    ) -> dict[LinkName, Health]:
        """Judge the last tick's probes and send the next. Returns every uplink's health.

        The links of a leaf that is not connected keep theirs, so that jobs wait for its restart. Where a
        leaf relays, they become absent, so that the others' traffic goes around it.
        Give the present `fabric` if its delays may have changed, and `extra` probes for links that need more.
        """
        heard, self._heard = self._heard, set()
        probed, self._probed = self._probed, set()
        answered = {
            link for leaf, links in self._watches.items() for link in links if (leaf, link.a_port) in heard
        }
        lively = {switch for link in answered for switch in (link.a, link.b)}
        frame = self._timer.next_frame() if self._timer else FRAME
        for leaf, watches in self._watches.items():
            session = self._sessions[leaf]
            for link, watch in watches.items():
                if fabric:
                    watch.follow(fabric.links[link.a, link.b].delay_us / 1000)
                if leaf in probed if session.connected else watch.relays:
                    watch.tick(link in answered, partial(self._received, link), {leaf, link.b} <= lively)
                else:
                    watch.start_over()
            if session.connected:
                session.send(frame, group=PROBE_GROUP)
                for link, watch in watches.items():
                    asked = extra.get((link.a, link.b), 0) if extra else 0
                    for _ in range(max(asked, EXTRA_PROBES if watch.in_doubt else 0)):
                        session.send(FRAME, port=link.a_port)
                self._probed.add(leaf)
        return {
            (link.a, link.b): w.health for watches in self._watches.values() for link, w in watches.items()
        }

    def _hear(self, leaf: str, port: int, frame: bytes) -> None:
        self._heard.add((leaf, port))
        if self._timer:
            self._timer.hear(leaf, port, frame)

    def _received(self, link: Link) -> Received:
        return self._frames(link.a, link.a_port), self._frames(link.b, link.b_port)

    def _frames(self, switch: str, port: int) -> int | None:
        cell = ("received", port)
        try:
            frames = self._sessions[switch].counters([cell], READ_TIMEOUT_S)[cell][0]
        except SwitchError:
            self.unanswered.add(switch)
            return None
        self.unanswered.discard(switch)
        return frames
