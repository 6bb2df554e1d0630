"""Puts pieces back together, and keeps each sender's messages in order until they are received."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from switchsum.hostlib.flows.framing import FlowMessage, allocate, bytes_of

BACKLOG_BYTES = 256 << 20  # Of one sender's messages that nobody has asked for yet.
BOOKKEEPING_BYTES = 512  # Charged to each message, so that empty ones are bounded too.


@dataclass(slots=True)
class _Assembly:
    message: FlowMessage
    space: memoryview
    missing_bytes: int


class Mailbox:
    """It has no socket, lock or clock; the transport supplies those."""

    def __init__(self) -> None:
        self._assemblies: dict[tuple[int, int], _Assembly] = {}
        self._next_number = defaultdict[int, int](int)
        self._held_bytes = defaultdict[int, int](int)
        self._ready: dict[int, dict[int, deque[tuple[int, FlowMessage]]]] = {}  # By tag, then by source.
        self._arrivals = itertools.count()
        self._due = 0  # So many more messages must come before any caller that found too few has enough.

    def has_room(self, source: int, number: int) -> bool:
        """Whether a piece of this message can be read without growing a backlog that is full."""
        return self._held_bytes[source] < BACKLOG_BYTES or (source, number) in self._assemblies

    def space_for(self, source: int, number: int, envelope: bytes, offset: int, length: int) -> memoryview:
        """The part of the final array that a piece is to be read into."""
        assembly = self._assemblies.get((source, number))
        if assembly is None:
            message = allocate(envelope)
            space = bytes_of(message.array)
            assembly = self._assemblies[source, number] = _Assembly(message, space, len(space))
            self._held_bytes[source] += _cost(message)
        if offset + length > len(assembly.space):
            raise ValueError("a piece lies outside its message")
        return assembly.space[offset : offset + length]

    def filled(self, source: int, number: int, length: int) -> bool:
        """Note that a piece has been read. Returns whether callers that wait should look again.

        One that waits for many ranks would otherwise look at them all on each arrival. It is woken
        early by a full backlog, so that it stops awaiting that sender.
        """
        filling = self._assemblies[source, number]
        filling.missing_bytes -= length
        if filling.missing_bytes:
            return False
        first = number = self._next_number[source]
        while (assembly := self._assemblies.get((source, number))) and not assembly.missing_bytes:
            self._make_ready(source, self._assemblies.pop((source, number)).message)
            number = self._next_number[source] = number + 1
        return number > first and (not self._due or self._held_bytes[source] >= BACKLOG_BYTES)

    def put(self, source: int, message: FlowMessage) -> None:
        """Add a message that crossed no network."""
        self._held_bytes[source] += _cost(message)
        self._make_ready(source, message)

    def lacking(self, sources: Sequence[int], tag: int) -> set[int]:
        """Those of `sources` with fewer messages ready than the times that they are named."""
        ready, lacking = self._ready.get(tag, {}), set(sources)
        if len(lacking) == len(sources):
            lacking.difference_update(ready)
        else:
            lacking = {
                source for source, count in Counter(sources).items() if len(ready.get(source, ())) < count
            }
        if lacking:
            self._due = min(self._due or len(lacking), len(lacking))
        return lacking

    def earliest(self, tag: int) -> int | None:
        """The source of the message that has waited longest."""
        if ready := self._ready.get(tag):
            return min(ready, key=lambda source: ready[source][0][0])
        self._due = 1
        return None

    def take(self, source: int, tag: int) -> FlowMessage:
        ready = self._ready[tag]
        _, message = ready[source].popleft()
        if not ready[source]:
            del ready[source]
        if not ready:
            del self._ready[tag]
        self._held_bytes[source] -= _cost(message)
        return message

    def held_bytes(self) -> int:
        return sum(self._held_bytes.values())

    def _make_ready(self, source: int, message: FlowMessage) -> None:
        queue = self._ready.setdefault(message.tag, {}).setdefault(source, deque())
        queue.append((next(self._arrivals), message))
        self._due = max(0, self._due - 1)


def _cost(message: FlowMessage) -> int:
    return message.array.nbytes + BOOKKEEPING_BYTES
