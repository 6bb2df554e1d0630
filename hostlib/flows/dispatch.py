"""Where hosts steer: sorts one rank's messages into a queue for each leaf. It has no socket or clock."""

from __future__ import annotations

import math
import operator
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from switchsum.hostlib.flows import framing
from switchsum.hostlib.flows.chunks import Outbox, QueuedMessage
from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.leaf_queue import C, LeafQueue, Wiring
from switchsum.hostlib.protocol.path_rules import PathRule
from switchsum.hostlib.user_rules import load_path_rule

EXPECTANT = operator.attrgetter("expectant")

T = TypeVar("T")


class Dispatcher(Generic[C]):
    def __init__(self, context: Context, wiring: Wiring[C]) -> None:
        self._context, self._wiring, self._random = context, wiring, random.Random(context.rank)
        self._new_rule: Callable[[int], PathRule] | None = None
        self._queues: dict[str, LeafQueue[C]] = {}
        self._outboxes: dict[int, Outbox] = {}
        self._leaves = [rank.leaf for rank in context.description.ranks]

    def consult(self, peers: Sequence[int], now: float) -> set[int]:
        """Ask the rules for the shares of a batch to `peers`. Returns those to which there is a route."""
        description, routed = self._context.description, set[int]()
        for leaf, behind in self._by_leaf(peers).items():
            route = description.route(self._leaves[self._context.rank], leaf)
            if route and route.paths:
                self._new_rule = self._new_rule or load_path_rule(description.multipath)
                queue = self._queues[leaf] = self._queues.get(leaf) or LeafQueue(self._wiring)
                if description is not queue.description:
                    if (weights := Counter(route.paths)) != queue.weights:
                        queue.follow(weights, self._new_rule(len(weights)), self._context.rank)
                    queue.scale_to(description)
                queue.consult(now)
                routed.update(behind)
        return routed

    def post(self, batch: list[tuple[int, int, framing.FlowMessage]]) -> list[tuple[Outbox, int]]:
        """Take these messages, each with its peer and its number. Their arrays are read until `detach`."""
        receipts = {}
        # Unshuffled, all senders would start on the same receiver.
        for peer, number, message in self._shuffled(batch):
            outbox = self._outboxes[peer] = self._outboxes.get(peer) or Outbox(peer)
            payload = framing.bytes_of(message.array)
            outbox.borrowed.append(QueuedMessage(outbox, number, framing.pack_envelope(message), payload))
            self._queues[self._leaves[peer]].add(outbox.borrowed[-1])
            receipts[outbox] = outbox.queued_bytes = outbox.queued_bytes + len(payload)
        return list(receipts.items())

    def deal(self, now: float, peers: Iterable[int], rested_s: float = 0.0) -> tuple[list[C], float]:
        """Queue what the paths toward these peers have room for. Call it when a connection has moved.

        With `rested_s` it is a routine look, which passes over a leaf that was looked at so lately.
        Returns the connections that were given something, and when to call again at the latest.
        """
        given: dict[C, None] = {}
        dues = []
        for leaf in self._by_leaf(peers):
            if (queue := self._queues.get(leaf)) and queue.worth_a_look(now, rested_s):
                dues.append(queue.deal(now, given))
        # In the order of the leaves, all senders would start on the same rack.
        return self._shuffled(list(given)) if len(dues) > 1 else list(given), min(dues, default=math.inf)

    def has_more(self, peer: int) -> bool:
        """Whether anything waits for room on the paths toward `peer`."""
        queue = self._queues.get(self._leaves[peer])
        return bool(queue and queue.has_more)

    @property
    def expectant(self) -> bool:
        """Whether a routine look may find a chunk arrived or overdue, with a path free to act on that."""
        return any(map(EXPECTANT, self._queues.values()))

    def owed(self) -> set[int]:
        """The peers that may yet be sent something."""
        return {peer for peer, outbox in self._outboxes.items() if outbox.owed}

    def forget(self, peer: int) -> None:
        if outbox := self._outboxes.pop(peer, None):
            self._queues[self._leaves[peer]].forget(outbox)

    def _by_leaf(self, peers: Iterable[int]) -> dict[str, list[int]]:
        grouped: dict[str, list[int]] = {}
        for peer in peers:
            grouped.setdefault(self._leaves[peer], []).append(peer)
        return grouped

    def _shuffled(self, items: list[T]) -> list[T]:
        return self._random.sample(items, len(items)) if len(items) > 1 else items
