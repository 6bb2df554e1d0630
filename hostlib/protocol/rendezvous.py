"""The server's side of the control connections, with no socket and no clock.

It gathers the ranks into a run, opens each collective once all have asked for it, and says who is missing.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from switchsum.hostlib.description import JobDescription
from switchsum.hostlib.protocol import wire
from switchsum.hostlib.protocol.channels import ChannelLedger
from switchsum.hostlib.protocol.congestion import ring_size
from switchsum.hostlib.protocol.destinations import Destination, to_rank
from switchsum.hostlib.protocol.lobby import Lobby
from switchsum.hostlib.protocol.matching import Opening, agree
from switchsum.hostlib.protocol.merging import COUNTERS, ServerCore
from switchsum.hostlib.protocol.messages import (
    MAIN_STREAM,
    PROTOCOL_VERSION,
    RANK_COUNTERS,
    SILENT_S,
    Message,
)
from switchsum.hostlib.protocol.steering import Wishes

# A rank may exit without a goodbye once it has its last result. The others get this long to receive theirs.
LAST_RESULTS_S = 0.5
PING_EVERY_S = 0.25  # While some rank asks why it waits.


@dataclass
class _Member:
    rank: int
    link: Hashable
    openings: dict[str, deque[Opening]] = field(default_factory=dict)  # By stream; none is empty.
    gone: str = ""  # Why, once it is.
    pinged_at: float = math.inf  # While the ping is unanswered.
    calls: tuple[str, ...] | None = None  # What it said that it is in.


class Rendezvous:
    """`send(link, message, data)` and `hang_up(link)` are the driver's; a link is whatever it likes."""

    stripe = 1  # Owners that take turns a fragment at a time fill links best. Longer turns cost less CPU.

    def __init__(
        self,
        description: JobDescription,
        send: Callable[[Any, Message, bytes], None],
        hang_up: Callable[[Any], None],
        draw_run: Callable[[], int],
    ) -> None:
        self.description = description
        self._size = len(description.ranks)
        self._send, self._hang_up, self._draw_run = send, hang_up, draw_run
        self._members: dict[Hashable, _Member] = {}  # In the order of their greetings.
        self._lobby = Lobby(self._size)
        self._running: list[_Member] = []
        self._ending = (math.inf, "")  # When the run will end, and why.
        self._pinged_at = -math.inf
        self.core: ServerCore | None = None
        self._ledger = ChannelLedger(())
        self._wishes = Wishes()
        self.supplied: list[bytes] = []  # Results from ranks, for the driver to `merge`.
        self.counters = Counter[str]()
        blank: dict[str, float] = dict.fromkeys((*RANK_COUNTERS, "waited_s", "slowest"), 0)
        self._earlier_runs = [dict(blank) for _ in range(self._size)]
        self.rank_reports = [dict(blank) for _ in range(self._size)]

    def knows(self, link: Hashable) -> bool:
        return link in self._members

    def receive(self, link: Hashable, message: Message, data: bytes, now: float) -> None:
        member = self._members.get(link)
        if member is None:
            self._greet(link, message)
            return
        waiting = link in self._lobby
        if not waiting:
            self._take_report(member.rank, message.get("report"))
        stream = str(message.get("stream", MAIN_STREAM))
        if message["type"] == "open" and self.core and not waiting:
            member.openings.setdefault(stream, deque()).append(Opening(message, data, now))
            self._open_collectives(self._group(message), stream, now)
        elif message["type"] == "answered":
            for rank in self._ledger.answered(message.get("first"), member.rank):
                if self.core and not self._running[rank].gone:
                    self._send(self._running[rank].link, {"type": "over", "first": message["first"]}, b"")
        elif message["type"] == "result" and self.core and (gradient := self.core.as_gradient(data)):
            self.supplied.append(gradient)
        elif message["type"] == "shares":
            self._tell_all(self._wishes.take(member.rank, message))
        elif message["type"] == "ask":
            self._ping(now)
            self._send(link, self._status(member, str(message.get("phase")), stream, now), b"")
        elif message["type"] == "pong" and isinstance(message.get("calls"), list):
            member.pinged_at, member.calls = math.inf, tuple(map(str, message["calls"]))
        elif message["type"] == "present" and waiting:
            self._count_in(member, now)
        elif message["type"] == "bye":
            self._leave(member, "left the job", math.inf, now)
        elif message["type"] == "abort":
            self._leave(member, f"failed: {message.get('why')}", now, now)

    def disconnected(self, link: Hashable, now: float) -> None:
        if link in self._members:
            self._leave(self._members[link], "died", now + LAST_RESULTS_S, now)

    def merge(
        self, packets: Iterable[bytes | memoryview]
    ) -> Iterator[tuple[Destination, list[tuple[int, bytearray]]]]:
        """Take gradients, and give each rank to send to, with its packets and the numbers that pick paths."""
        if self.core is None:
            self.counters["refused"] += sum(1 for _ in packets)
            return
        if self.description.partition or self.supplied:
            packets = self._recovering(self.core, packets)
        results = []
        for fragment, packet, rank in self.core.receive(packets):
            if rank is None:
                results.append((fragment, packet))
            else:
                yield to_rank(self.description, rank), [(fragment, packet)]
        if self.core.by_trees:
            results = [(packet[wire.TREE_AT], packet) for _, packet in results]
        # The leaves address each copy of a multicast result, so any rank gets it that far.
        if results:
            yield to_rank(self.description, 0), results

    def report(self) -> dict[str, Any]:
        counters = {name: self.counters[name] for name in (*COUNTERS, "collectives")}
        return {**counters, "ranks": [dict(rank) for rank in self.rank_reports]}

    @property
    def deadline(self) -> float:
        """When `tick` is next needed."""
        return self._ending[0]

    def tick(self, now: float) -> None:
        if now >= self._ending[0]:
            self._end_run(self._ending[1])

    def dismiss(self, message: Message) -> None:
        """Send every rank one last message."""
        for link in self._members:
            self._send(link, message, b"")

    def _tell_all(self, message: Message | None) -> None:
        for member in self._running:
            if message and not member.gone:
                self._send(member.link, message, b"")

    def _recovering(
        self, core: ServerCore, packets: Iterable[bytes | memoryview]
    ) -> Iterator[bytes | memoryview]:
        """Where the switches answer, a resend may be for a result that only other ranks have. Ask one."""
        while self.supplied:
            yield self.supplied.pop()
        for packet in packets:
            seen = core.catch_up(packet)
            yield packet
            if seen and seen[1] and (ranks := core.lacking(seen[0])):
                asked = self._running[ranks[sum(seen) % len(ranks)]]
                if not asked.gone:
                    self._send(asked.link, {"type": "lacking", "fragment": seen[0]}, b"")

    def _greet(self, link: Hashable, message: Message) -> None:
        rank = message.get("rank")
        if message["type"] != "hello" or message.get("version") != PROTOCOL_VERSION:
            why = f"it speaks version {PROTOCOL_VERSION} of the protocol; install the same release everywhere"
        elif message.get("admission") != self.description.admission:
            why = "it serves another admission; give every host the current job description"
        elif not isinstance(rank, int) or not 0 <= rank < self._size:
            why = f"the tenant has no rank {rank}"
        else:
            self._members[link] = _Member(rank, link)
            for called in self._lobby.enter(link, rank):
                self._send(called, {"type": "roll"}, b"")
            return
        self._send(link, {"type": "refused", "why": why}, b"")
        self._hang_up(link)

    def _count_in(self, member: _Member, now: float) -> None:
        self._lobby.answer(member.link)
        # Only one process can hold a rank's UDP port, so any that greeted before this one is dead.
        before = itertools.takewhile(lambda other: other is not member, self._members.values())
        for earlier in [other for other in before if other.rank == member.rank]:
            if self.knows(earlier.link):
                self._leave(earlier, "was started again", now, now)
        if len(present := self._lobby.present()) == self._size:
            self._start_run([present[rank] for rank in range(self._size)])

    def _start_run(self, links: Sequence[Hashable]) -> None:
        run, ring = self._draw_run(), ring_size(self.description)
        for link in links:
            self._lobby.leave(link)
        self._running = [self._members[link] for link in links]
        self.core = ServerCore(self.description.tenant_id, run, self._size, self.counters, ring)
        self.core.by_trees, self._wishes = self.description.adaptive, Wishes()
        self._ledger = ChannelLedger([rank.leaf for rank in self.description.ranks])
        self._earlier_runs = [dict(report) for report in self.rank_reports]
        for member in self._running:
            self._send(member.link, {"type": "welcome", "run": run, "ring": ring}, b"")

    def _group(self, opening: Message) -> Sequence[_Member]:
        """Whose call it is. A group is only a list in its openings, so the server keeps nothing of one."""
        ranks = opening.get("members")
        if not isinstance(ranks, list) or not all(type(r) is int and 0 <= r < self._size for r in ranks):
            return self._running
        return [self._running[rank] for rank in dict.fromkeys(ranks)] or self._running

    def _open_collectives(self, group: Sequence[_Member], stream: str, now: float) -> None:
        while all(stream in member.openings for member in group):
            ranks = [member.rank for member in group]
            openings = [member.openings[stream].popleft() for member in group]
            slowest = ranks[max(range(len(ranks)), key=lambda index: openings[index].arrived_at)]
            self.rank_reports[slowest]["slowest"] += 1
            self.counters["collectives"] += 1
            verdict, data = agree(openings, ranks)
            if kind := verdict.pop("exchange", None):
                verdict.update(self._ledger.open(str(kind), ranks), members=ranks, stripe=self.stripe)
            elif self.description.partition and verdict["type"] == "go" and openings[0].message.get("values"):
                verdict["closing"] = self._ledger.open_closing(ranks)  # No rank may leave with the only copy.
            verdict.update(stream=stream, slowest=slowest)
            for member, opening in zip(group, openings, strict=True):
                waited_s = now - opening.arrived_at
                self.rank_reports[member.rank]["waited_s"] += waited_s
                if not member.openings[stream]:
                    del member.openings[stream]
                self._send(member.link, {**verdict, "waited_s": waited_s}, data)
        self._end_if_stranded()

    def _end_if_stranded(self) -> None:
        if any(member.gone for member in self._running):
            waiting = (queue[0].message for member in self._running for queue in member.openings.values())
            if gone := next((m.gone for opening in waiting for m in self._group(opening) if m.gone), None):
                self._end_run(gone)

    def _ping(self, now: float) -> None:
        if now - self._pinged_at >= PING_EVERY_S:
            stale, self._pinged_at = now - self._pinged_at > SILENT_S, now
            for member in self._members.values():
                member.calls = None if stale else member.calls
                if member.pinged_at == math.inf:
                    member.pinged_at = now
                    self._send(member.link, {"type": "ping"}, b"")

    def _status(self, asker: _Member, phase: str, stream: str, now: float) -> Message:
        """Whom the asker's call waits for, who is silent, and what the others are in."""
        members, missing = [member for member in self._running if not member.gone], []
        joined = {*self._lobby.present(), asker.rank} if asker.link in self._lobby else set()
        if joined:
            members, missing = [], [rank for rank in range(self._size) if rank not in joined]
        elif phase == "summing" and self.core:
            missing = self.core.missing_ranks()
        elif stream in asker.openings:
            group = self._group(asker.openings[stream][0].message)
            missing = [member.rank for member in group if stream not in member.openings]
        calls: dict[tuple[str, ...], list[int]] = {}
        for member in members:
            if member.calls is not None:
                calls.setdefault(member.calls, []).append(member.rank)
        return {
            "type": "status",
            "joined": len(joined),
            "missing": missing,
            "silent": [member.rank for member in members if now - member.pinged_at >= SILENT_S],
            "calls": list(calls.items()),
        }

    def _leave(self, member: _Member, how: str, fatal_at: float, now: float) -> None:
        del self._members[member.link]
        self._hang_up(member.link)
        member.gone = f"rank {member.rank} ({self.description.ranks[member.rank].host}) {how}"
        if member.link in self._lobby:
            self._lobby.leave(member.link)
            return
        member.openings.clear()
        self._ending = min(self._ending, (fatal_at, member.gone))
        if now >= self._ending[0] or all(other.gone for other in self._running):
            self._end_run(self._ending[1])
        else:
            self._tell_all(self._wishes.forget(member.rank))
            self._end_if_stranded()

    def _end_run(self, why: str) -> None:
        for member in self._running:
            if not member.gone:
                del self._members[member.link]
                self._send(member.link, {"type": "failed", "why": why}, b"")
                self._hang_up(member.link)
        self.supplied.clear()
        self._running, self.core, self._ending = [], None, (math.inf, "")

    def _take_report(self, rank: int, report: object) -> None:
        if isinstance(report, dict):
            for name in RANK_COUNTERS:
                if isinstance(report.get(name), int):
                    earlier = 0 if name == "window" else int(self._earlier_runs[rank][name])
                    self.rank_reports[rank][name] = earlier + report[name]
