"""A rank's side of the control protocol, with no socket and no clock: calls and messages go in and out."""

from __future__ import annotations

import hashlib
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from switchsum.hostlib.description import JobDescription
from switchsum.hostlib.errors import MismatchError
from switchsum.hostlib.protocol import wire
from switchsum.hostlib.protocol.collectives import Collective
from switchsum.hostlib.protocol.congestion import CongestionControl
from switchsum.hostlib.protocol.fragments import Packet, Sender
from switchsum.hostlib.protocol.messages import COPY, MAIN_STREAM, PROTOCOL_VERSION, Message
from switchsum.hostlib.protocol.peers import ExchangeWorker, PeerCore
from switchsum.hostlib.protocol.stalls import Inquiry, Phase, Wait
from switchsum.hostlib.protocol.steering import Steering
from switchsum.hostlib.protocol.timers import BUSY_MACHINE, Floors, Timers
from switchsum.hostlib.protocol.worker import WorkerCore

REPORT_EVERY_S = 0.5
CALLS_NAMED = 3  # Of a rank's unfinished calls, when the server asks what it is in.


class RankCore:
    """Collectives pass through three queues: submitted, opening, and agreed.

    Each stream keeps its order through the first two. The third has the server's order, as on all ranks.
    """

    def __init__(
        self,
        description: JobDescription,
        rank: int,
        new_control: Callable[[], CongestionControl],
        send: Callable[[Message, bytes], None],
        floors: Floors = BUSY_MACHINE,
        steering: Steering | None = None,
    ) -> None:
        self._steering = steering
        self._description, self._rank, self._send = description, rank, send
        self.run: int | None = None
        # For each of `workers`: sums through the server, sums among the ranks, and copies.
        self.controls, self.timers = [new_control() for _ in range(3)], [Timers(floors) for _ in range(3)]
        self._start_run(0, 1)  # Idle until the real one begins.
        self.inquiry = Inquiry(rank, send)
        self._joining = Wait("connect()", Phase.JOINING)
        self._submitted: list[Collective] = []
        self._opening: list[Collective] = []
        self._agreed: deque[Collective] = deque()
        self._unreported: deque[Collective] = deque()  # Transfers whose end the server wants to hear of.
        self._copies = 0  # Among those agreed.
        self.crowded_out = ""  # The first call for which the leaves had no channel.
        self.elsewhere: list[Wait] = []  # Unfinished calls that flows or Gloo carry.
        self.collectives = self.switch_bytes = self.inline_bytes = self.other_bytes = 0
        self.waited_s = 0.0
        self.slowest = Counter[int]()
        self._reported = (self.report(), 0.0)

    @property
    def busy(self) -> bool:
        return bool(self._submitted or self._opening or self._agreed)

    @property
    def moving(self) -> bool:
        """False while there is no fragment to send, to await or to let go of."""
        return bool(self.peers.exchanges) or self.data.holds_work

    def follow(self, description: JobDescription) -> None:
        self._description = description
        self.data.confine(description.partition)
        for timers in self.timers:
            timers.follow(description)
        if self._steering:
            self._steering.follow(description)

    def greet(self) -> None:
        """Call this on each new connection to the server."""
        self.inquiry.forget_server()
        hello = {"type": "hello", "version": PROTOCOL_VERSION, "admission": self._description.admission}
        self._send({**hello, "rank": self._rank}, b"")

    def submit(self, collective: Collective) -> None:
        self._submitted.append(collective)

    def prepare(self) -> bool:
        """Take one submitted collective a step toward opening. True if there may be more to do at once."""
        if not self._submitted:
            return False
        held: set[str] = set()
        for index, collective in enumerate(self._submitted):
            if collective.stream in held or self._awaits_memory(collective, index):
                held.add(collective.stream)
            elif not collective.scan_further():
                return True
            else:
                self._open(collective)
                del self._submitted[index]
                return bool(self._submitted)
        return False

    def hear(self, message: Message, data: bytes, now: float) -> None:
        kind = message["type"]
        if kind in ("go", "mismatch"):
            self._agree(message, data)
        elif kind == "roll":
            self._send({"type": "present"}, b"")
        elif kind == "welcome":
            self.run = message["run"]
            self._start_run(message["run"], message["ring"])
        elif kind == "over":
            self.peers.forget(message["first"])
            next(c for c in self._agreed if c.closing == message["first"]).finish()
        elif kind == "lacking" and (result := self.data.result(message["fragment"])):
            self._send({"type": "result"}, result)
        elif kind == "ping":
            waits = [c.wait for c in (*self._agreed, *self._opening, *self._submitted)] + self.elsewhere
            names = list(dict.fromkeys(wait.call for wait in waits))
            self._send({"type": "pong", "calls": names[:CALLS_NAMED]}, b"")
        elif kind == "status":
            self.inquiry.hear(message, now)
        elif kind == "shares" and self._steering:
            self._steering.hear(message)

    def receive(self, packets: Iterable[Packet], now: float) -> None:
        """Take what has come to the rank's result port, and what has landed in `tables`."""
        for packet in packets:
            any(worker.table.land(packet) for worker in self.workers)
        self.data.receive((), now)
        for worker in self.workers[1:] if self.peers.exchanges else ():
            worker.receive((), now)

    def deadline(self, now: float) -> float:
        due_at = self.data.deadline(now)
        return min(due_at, self.peers.deadline(now)) if self.peers.exchanges else due_at

    def finished(self) -> Iterator[Collective]:
        """Take those that are over. Sums keep their order, as do copies, and a barrier follows both."""
        while self._unreported and self._unreported[0].answered:
            self._report_answered(self._unreported.popleft().closing)
        while self._agreed and self._agreed[0].over:
            self._copies -= self._agreed[0].kind == COPY
            yield self._agreed.popleft()
        for collective in [c for c in self._agreed if c.kind != self._agreed[0].kind] if self._copies else ():
            if not collective.over or not collective.memory:
                break
            self._agreed.remove(collective)
            self._copies -= collective.kind == COPY
            yield collective

    def abandoned(self) -> list[Collective]:
        """Take all collectives, when the job has ended."""
        left = [*self._agreed, *self._opening, *self._submitted]
        self._agreed, self._opening, self._submitted = deque(), [], []
        return left

    def tick(self, now: float, timeout_s: float) -> None:
        due = self.run is not None and now - self._reported[1] >= REPORT_EVERY_S
        if due and self.report() != self._reported[0]:
            self._reported = (self.report(), now)
            self._send({"type": "report", "report": self._reported[0]}, b"")
        if self._steering:
            self._steering.tick(now)
        self.inquiry.follow(self._longest_wait(now), now, timeout_s)

    def report(self) -> dict[str, int]:
        data, sums, copies = self.workers
        return {
            "sent": data.sent + sums.sent + copies.sent,
            "resent": data.resent + sums.resent + copies.resent,
            "marks": data.marks + sums.marks + copies.marks,
            "window": int(data.control.window),
            "switch_bytes": self.switch_bytes,
            "host_bytes": self.inline_bytes + self.other_bytes,
        }

    def _longest_wait(self, now: float) -> Wait | None:
        if self.run is None:
            return self._joining.note(self.inquiry.joined, now)
        # A stream waits in its first unfinished call. All that are agreed share the data path's progress.
        firsts = {c.stream: c for c in reversed((*self._agreed, *self._opening))}.values()
        moved = sum(worker.answered for worker in self.workers)
        waits = [c.wait.note(moved if c.wait.phase is Phase.SUMMING else None, now) for c in firsts]
        others = [wait.note(wait.measure(), now) for wait in self.elsewhere]
        return min(waits or others, key=lambda wait: (not wait.ranks, wait.since), default=None)

    def _awaits_memory(self, collective: Collective, index: int) -> bool:
        """Its values mean nothing until an earlier collective on the same memory is complete."""
        if not collective.memory or collective.exponents or not (self._agreed or self._opening or index):
            return False
        earlier = (*self._agreed, *self._opening, *self._submitted[:index])
        return any(
            np.may_share_memory(a, b) for other in earlier for a in other.memory for b in collective.memory
        )

    def _open(self, collective: Collective) -> None:
        self._opening.append(collective)
        message, data = collective.opening()
        message.update(type="open", collective=collective.name, stream=collective.stream)
        if collective.members:
            message["members"] = collective.members
        if collective.caller:
            message["caller"] = collective.caller
        if collective.racing:
            message["racing"] = True
        if not collective.inline:
            message["report"] = self.report()
        self._send(message, data)

    def _agree(self, message: Message, data: bytes) -> None:
        collective = next(c for c in self._opening if c.stream == message["stream"])
        self._agreed.append(collective)
        self._opening.remove(collective)
        self._copies += collective.kind == COPY
        collective.wait.phase = Phase.SUMMING
        self.collectives += 1
        self.waited_s += message["waited_s"]
        self.slowest[message["slowest"]] += 1
        if message["type"] == "mismatch":
            collective.error = MismatchError(message["why"])
            return
        collective.begin(message, data, self._sender)
        if "closing" in message:
            self._unreported.append(collective)
        collective.closing = message.get("first", message.get("closing"))
        if collective.work:
            self.peers.submit(collective.work)
        crowded = message.get("channel") == wire.CHANNELS
        if collective.work and not crowded:
            self.switch_bytes += collective.payload_bytes
        else:
            self.inline_bytes += collective.payload_bytes
        self.crowded_out = self.crowded_out or (collective.name if crowded else "")

    def _start_run(self, run: int, ring: int) -> None:
        sender = self._sender = Sender(self._description.tenant_id, run, self._rank)
        self.data = WorkerCore(*sender, self.controls[0], self.timers[0], ring)
        sums, copies = (ExchangeWorker(sender, self.controls[n], self.timers[n]) for n in (1, 2))
        self.workers = (self.data, sums, copies)
        self.tables = struct.pack("3P", *(worker.table.address for worker in self.workers))  # For C.
        for worker in self.workers:
            worker.steering = self._steering
        self.peers = PeerCore(self.data, sums, copies, self._report_answered)
        self.data.confine(self._description.partition)

    def _report_answered(self, closing: int | None) -> None:
        self._send({"type": "answered", "first": closing}, b"")


class CallNames:
    """Names each call alike on all ranks, by its stream and its number there."""

    STREAMS_KEPT = 4096

    def __init__(self, main: str = MAIN_STREAM) -> None:
        self._main = main
        self._counts: dict[str, int] = {}

    def next(self, stream: str) -> str:
        # Each callback has a stream that is never used again, so the least recently used are dropped.
        count = self._counts[stream] = self._counts.pop(stream, 0) + 1
        if len(self._counts) > self.STREAMS_KEPT:
            del self._counts[next(name for name in self._counts if name != self._main)]
        name = f"{stream}/{count}"
        return name if len(name) <= 64 else hashlib.sha256(name.encode()).hexdigest()[:16]
