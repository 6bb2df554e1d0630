"""`Flows`: what a rank calls to move arrays to other ranks."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from switchsum.hostlib.errors import ArgumentError, DeadlineError, PeerError, RuleError, SwitchsumError
from switchsum.hostlib.flows import collectives
from switchsum.hostlib.flows.chunks import Outbox
from switchsum.hostlib.flows.context import Context, FlowTransport, Observer
from switchsum.hostlib.flows.framing import INTEGERS, FlowMessage, checked_rank, sendable
from switchsum.hostlib.flows.paths import stripe_bytes
from switchsum.hostlib.flows.transport import Transport

CHECK_S = 0.1
MAX_TAG = 2**63 - 1
ALLTOALL_TAG, BROADCAST_TAG, RING_TAG, HALVING_DOUBLING_TAG = -1, -2, -3, -4  # Out of callers' reach.
CALLS = {-1: "alltoall()", -2: "broadcast()", -3: "ring_allreduce()", -4: "halving_doubling_allreduce()"}
COUNTERS = ("messages_sent", "pieces_sent", "bytes_sent", "bytes_received", "refused", "nudges")

Result = TypeVar("Result")


class Flows:
    """Messages between ranks. Those from one rank with one tag arrive in the order of sending.

    `send`, `recv`, `recv_any` and `exchange` may be called from several threads. Collectives must be
    called in the same order on every rank, so from one thread at a time.
    """

    def __init__(
        self, context: Context, observer: Observer | None = None, transport: FlowTransport | None = None
    ) -> None:
        self._context, self._observer = context, observer
        self._transport = transport or Transport(context)
        self._closed = False

    def send(self, array: np.ndarray, to: int, tag: int = 0) -> None:
        """Return once the kernel has the bytes, without waiting for the matching `recv`."""
        self.exchange([(to, array)], [], tag)

    def recv(self, source: int | None, tag: int = 0, timeout: float | None = None) -> np.ndarray:
        """The next array from `source`, or from any rank if that is None. A timeout loses nothing."""
        if source is None:
            return self.recv_any(tag, timeout)[1]
        return self.exchange([], [source], tag, timeout)[0]

    def recv_any(self, tag: int = 0, timeout: float | None = None) -> tuple[int, np.ndarray]:
        """The array with this tag that has waited longest, and the rank that sent it."""
        return self._take_any(_checked_tag(tag), range(self._context.size), timeout, f"recv(tag={tag})")

    def _take_any(
        self, tag: int, sources: Iterable[int], timeout: float | None, call: str
    ) -> tuple[int, np.ndarray]:
        transport, others = self._transport, set(sources) - {self._context.rank}

        def attempt() -> tuple[int, np.ndarray] | set[int]:
            source = transport.mailbox.earliest(tag)
            if source is not None:
                return source, transport.mailbox.take(source, tag).array
            if others and all(map(transport.silent, others)):
                raise PeerError(f"no message can come: {self._name(others)} left the job")
            return others

        return self._wait(call, attempt, timeout, needs_all=False)

    def exchange(
        self,
        sends: Iterable[tuple[int, np.ndarray]] = (),
        sources: Iterable[int] = (),
        tag: int = 0,
        timeout: float | None = None,
    ) -> list[np.ndarray]:
        """Send a batch of (rank, array), planned as one, and receive one array from each source."""
        messages = self._round(_checked_tag(tag), sends, sources, timeout=timeout)
        return [message.array for message in messages]

    def alltoall(self, chunks: Sequence[np.ndarray] | np.ndarray) -> list[np.ndarray]:
        """Send `chunks[r]` to each rank r, and return what each sent here. Shapes may differ."""
        size = self._context.size
        try:
            count = len(chunks)
        except TypeError:
            raise ArgumentError(f"alltoall needs a list of arrays, not {type(chunks).__name__}") from None
        if count != size:
            raise ArgumentError(f"alltoall needs one chunk for each of the {size} ranks, not {count}")
        return [message.array for message in self._round(ALLTOALL_TAG, enumerate(chunks), range(size))]

    def broadcast(self, array: np.ndarray, root: int = 0) -> np.ndarray:
        """Overwrite `array` with the root's, and return it."""
        run_round = functools.partial(self._round, BROADCAST_TAG)
        collectives.broadcast(run_round, self._context.rank, self._context.size, array, self._rank(root))
        return array

    def ring_allreduce(self, array: np.ndarray, op: str = "sum") -> np.ndarray:
        """Reduce in place around a ring, adding on the hosts in the array's own type."""
        description = self._context.description
        self._reduction(RING_TAG, array, op).ring(description.slowest_packet_s, stripe_bytes(description))
        return array

    def halving_doubling_allreduce(self, array: np.ndarray, op: str = "sum") -> np.ndarray:
        """Reduce in place by recursive halving and doubling, adding on the hosts in the array's own type."""
        self._reduction(HALVING_DOUBLING_TAG, array, op).halving_doubling()
        return array

    def stats(self) -> dict[str, int]:
        transport = self._transport
        with transport.changed:
            return {
                **{name: transport.counters[name] for name in COUNTERS},
                "connections": transport.connection_count(),
                "backlog_bytes": transport.mailbox.held_bytes(),
            }

    def close(self, graceful: bool = True) -> None:
        """Stop. A graceful close first waits until the peers have read all that was sent to them."""
        transport = self._transport
        with transport.changed:
            if self._closed:
                return
            self._closed = True
        try:
            if graceful and not transport.failure:
                with transport.changed:
                    transport.leave()
                # If the job fails meanwhile, the kernel still delivers what it can.
                with contextlib.suppress(SwitchsumError):
                    self._wait("close()", lambda: transport.unconfirmed() or None, None)
        finally:
            transport.stop()

    def abandon(self) -> None:
        """In a forked child: close the descriptors and send nothing."""
        self._closed = True
        self._transport.abandon()

    def _reduction(self, tag: int, array: np.ndarray, op: str) -> collectives.Reduction:
        run_round = functools.partial(self._round, tag)
        return collectives.Reduction(run_round, self._context.rank, self._context.size, array, op)

    def _round(
        self,
        tag: int,
        sends: Iterable[tuple[int, np.ndarray]],
        sources: Iterable[int],
        label: str = "",
        timeout: float | None = None,
        shown_tag: int | None = None,
    ) -> list[FlowMessage]:
        transport = self._transport
        batch = [(self._rank(to), FlowMessage(tag, sendable(array), label)) for to, array in sends]
        senders = [self._rank(source) for source in sources]
        self._timeout(timeout)
        try:
            receipts = self._post(batch) if batch else []
        except RuleError as error:
            self._context.fail(error)
            raise

        def attempt() -> list[FlowMessage] | set[int]:
            unwritten = {connection.peer for connection, end in receipts if connection.written_bytes < end}
            lacking = transport.mailbox.lacking(senders, tag)
            if transport.lost:
                self._raise_if_lost([*unwritten, *filter(transport.silent, lacking)])
            return unwritten | lacking or [transport.mailbox.take(source, tag) for source in senders]

        unsent = [connection for connection, _ in receipts]
        try:
            shown = tag if shown_tag is None else shown_tag
            call = (
                CALLS.get(shown)
                or f"{'recv' if not batch else 'exchange' if senders else 'send'}(tag={shown})"
            )
            messages = self._wait(call, attempt, timeout)
            # A connection has now given the kernel all of it. An outbox may hold a send buffer's worth.
            unsent = [each for each in unsent if isinstance(each, Outbox)]
            return messages
        finally:
            if unsent:
                with transport.changed:
                    for connection in unsent:
                        if connection.peer not in transport.lost:
                            connection.detach()

    def _post(self, batch: list[tuple[int, FlowMessage]]) -> Sequence[tuple[Any, int]]:
        transport, rank = self._transport, self._context.rank
        peers = {peer for peer, _ in batch}
        remote = [each for each in batch if each[0] != rank] if rank in peers else batch
        self._check(peers)
        with transport.changed:
            self._raise_if_stopped()
            self._raise_if_lost(peers)
            receipts = transport.post(remote)
            if rank in peers:
                for message in (message for peer, message in batch if peer == rank):
                    transport.mailbox.put(rank, FlowMessage(message.tag, message.array.copy(), message.label))
                transport.changed.notify_all()
        if self._observer:
            self._observer.count_host_bytes(sum([message.array.nbytes for _, message in remote]))
        return receipts

    def _wait(
        self,
        call: str,
        attempt: Callable[[], Result | set[int]],
        timeout: float | None,
        needs_all: bool = True,
    ) -> Result:
        """Repeat `attempt`, under the lock, for as long as it returns the set of ranks that it waits for."""
        transport, observer = self._transport, self._observer
        # A caller that sets its own timeout, or takes any sender, expects to wait for late ranks.
        expects_timeout, blames_ranks = timeout is not None, needs_all and timeout is None
        timeout = self._timeout(timeout)
        deadline = transport.now() + timeout
        tracked: set[int] | None = None

        def superseded(ranks: set[int]) -> bool:
            return tracked is not ranks

        try:
            while True:
                pause = min(deadline, transport.now() + CHECK_S)
                with transport.changed:
                    while True:
                        self._raise_if_stopped()
                        outcome = attempt()
                        if not isinstance(outcome, set):
                            transport.resume()
                            return outcome
                        if transport.now() >= pause:
                            break
                        for peer in outcome:
                            transport.awaited[peer] += 1
                        try:
                            transport.sleep(outcome, pause, call, expects_timeout)
                        finally:
                            for peer in outcome:
                                transport.awaited[peer] -= 1
                self._check(outcome if needs_all else ())  # The job's own locks are taken outside ours.
                if pause >= deadline:
                    awaited = self._name(outcome) if needs_all else "a message from any rank"
                    cause = observer and observer.stall_cause()
                    why = f": {cause}" if cause else ""
                    raise DeadlineError(f"rank {self._context.rank} waited {timeout:g} s for {awaited}{why}")
                if observer and outcome != tracked:
                    tracked = outcome
                    over = functools.partial(superseded, outcome)
                    observer.track(call, over, 0, outcome if blames_ranks else (), transport.bytes_moved)
        finally:
            tracked = None

    def _check(self, peers: Iterable[int]) -> None:
        self._context.check()
        for peer in peers:
            self._context.check(peer)

    def _raise_if_stopped(self) -> None:
        if failure := self._transport.failure:
            raise type(failure)(*failure.args)

    def _raise_if_lost(self, peers: Iterable[int]) -> None:
        for peer in peers:
            if reason := self._transport.lost.get(peer):
                raise PeerError(f"{self._name([peer])} {reason}")

    def _name(self, ranks: Iterable[int]) -> str:
        hosts = self._context.description.ranks
        return ", ".join(f"rank {rank} ({hosts[rank].host})" for rank in sorted(ranks))

    def _rank(self, rank: object) -> int:
        return checked_rank(rank, self._context.size)

    def _timeout(self, timeout: float | None) -> float:
        if timeout is None:
            return self._context.timeout_s
        if not isinstance(timeout, numbers.Real) or not 0 <= timeout < math.inf:
            raise ArgumentError(f"timeout is {timeout!r}; expected a finite number of seconds, 0 or more")
        return timeout


def _checked_tag(tag: object) -> int:
    if not isinstance(tag, INTEGERS) or not 0 <= tag <= MAX_TAG:
        raise ArgumentError(f"tag is {tag!r}; expected an integer from 0 to 2**63 - 1")
    return int(tag)
