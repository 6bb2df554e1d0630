"""Steered flows go out in chunks: as a pure core, and over real TCP on loopback."""

import dataclasses
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.labs import eventually
from support.loopback_flows import FakeContext, describe, loopback_ranks
from switchsum.hostlib.description import Route
from switchsum.hostlib.flows import connections, framing, lanes
from switchsum.hostlib.flows.chunks import PILE
from switchsum.hostlib.flows.dispatch import Dispatcher
from switchsum.hostlib.flows.leaf_queue import Wiring
from switchsum.hostlib.flows.transport import LEAST_CHUNK_BYTES
from switchsum.hostlib.protocol.feedback import Feedback
from switchsum.hostlib.sockets.detours import recent_trip

ARRAY = np.arange(500_000, dtype=np.int32)
TICK_S = 0.001


@dataclasses.dataclass(eq=False)
class Pipe:
    """Carries so many bytes a tick."""

    rate: int
    queued_bytes: int = 0
    arrived: int = 0
    chunks: list[int] = dataclasses.field(default_factory=list)
    headers: framing.HeaderWriter = dataclasses.field(default_factory=framing.HeaderWriter)

    def enqueue(self, *buffers):
        self.queued_bytes += sum(map(len, buffers))
        self.chunks.append(len(buffers[-1]))

    def drained(self):
        return self.arrived == self.queued_bytes

    def arrived_bytes(self):
        return self.arrived

    def feedback(self):
        return Feedback()

    def detoured(self):
        return False


def ticks_to_send(rate_of, peers=(1,), awaited=None, array=ARRAY, least_chunk_bytes=0, pipes=None):
    """`rate_of(peer, spine)` is the most that a path carries. Returns the time, and the bytes queued."""
    pipes = {} if pipes is None else pipes

    def connect(peer, ports, _):
        return pipes.setdefault((peer, ports), Pipe(rate_of(peer, (ports[0] - 0x6000) // 2)))

    context = FakeContext(0, describe(8, "adaptive"))
    dispatcher = Dispatcher(context, Wiring(connect, lambda: None, Counter(), TICK_S, least_chunk_bytes))
    assert dispatcher.consult(peers, 0) == set(peers)
    dispatcher.post([(peer, 0, framing.FlowMessage(0, array)) for peer in peers])
    for tick in range(10_000):
        dispatcher.deal(tick * TICK_S, peers)
        if not dispatcher.owed() & set(awaited or peers):
            return tick, sum(pipe.queued_bytes for pipe in pipes.values())
        carried = Counter()
        for (_, path), pipe in pipes.items():
            moved = min(pipe.queued_bytes - pipe.arrived, max(0, pipe.rate - carried[path]))
            pipe.arrived += moved
            carried[path] += moved
    pytest.fail("the message never arrived")


@pytest.mark.parametrize("rates", [(2000, 2000, 2000), (1000, 2000, 2000), (200, 2000, 2000), (0, 0, 2000)])
@pytest.mark.parametrize("least_chunk_bytes", [0, LEAST_CHUNK_BYTES])
def test_a_first_batch_fills_paths_of_unknown_rates(rates, least_chunk_bytes):
    ticks, queued_bytes = ticks_to_send(lambda _, spine: rates[spine], least_chunk_bytes=least_chunk_bytes)
    assert ARRAY.nbytes / ticks > 0.85 * sum(rates)
    assert queued_bytes < ARRAY.nbytes * (1.01 if min(rates) == 2000 else 1.1)


@pytest.mark.parametrize("least_chunk_bytes", [0, LEAST_CHUNK_BYTES])
@pytest.mark.parametrize("rates", [(9000, 9000, 9000), (400, 9000, 3000), (0, 9000, 9000)])
@pytest.mark.parametrize("peers", [(1,), (1, 3, 5, 7)])
def test_a_message_of_any_length_arrives(least_chunk_bytes, rates, peers):
    for size in (0, *(2**power + by for power in range(1, 21) for by in (-1, 1))):
        pipes, array = {}, np.zeros(size, "u1")
        ticks_to_send(lambda _, spine: rates[spine], peers, None, array, least_chunk_bytes, pipes)
        for peer in peers:
            chunks = [n for (to, _), pipe in pipes.items() if to == peer and pipe.rate for n in pipe.chunks]
            assert chunks and sum(chunks) >= size


def test_a_path_that_is_only_slow_has_nothing_sent_again():
    _, queued_bytes = ticks_to_send(lambda _, spine: 2000 if spine else 900)
    assert queued_bytes < 1.02 * ARRAY.nbytes


@pytest.mark.parametrize("size", [150_000, 280_000, 333_333, 900_000])
def test_equal_paths_get_equal_bytes_when_the_messages_do_not_divide_among_them(size):
    pipes, loads = {}, Counter()
    ticks_to_send(lambda *_: 300, (1, 3, 5, 7), None, np.zeros(size, "u1"), LEAST_CHUNK_BYTES, pipes)
    for (_, ports), pipe in pipes.items():
        loads[ports] += pipe.queued_bytes
    assert len(loads) == 3 and max(loads.values()) < 1.02 * 4 * size / 3


def test_short_messages_go_in_equal_pieces_until_a_path_is_behind():
    pipes = {}

    def connect(peer, ports, _):
        return pipes.setdefault(ports, Pipe(0))

    wiring = Wiring(connect, lambda: None, Counter(), 1.0, LEAST_CHUNK_BYTES)
    dispatcher = Dispatcher(FakeContext(0, describe(8, "adaptive")), wiring)
    for number in range(8):
        dispatcher.consult([1], number * TICK_S)
        dispatcher.post([(1, number, framing.FlowMessage(0, np.zeros(36_000, "u1")))])
        dispatcher.deal(number * TICK_S, [1])
        late, *others = pipes.values()
        for pipe in others:
            pipe.arrived = pipe.queued_bytes
    assert late.chunks == [12_000] * PILE
    assert all(pipe.chunks[:PILE] == late.chunks for pipe in others)
    assert sum(sum(pipe.chunks) for pipe in others) > 2 * 8 * 12_000


def test_only_a_path_that_keeps_up_gets_long_chunks():
    pipes = {}
    ticks, _ = ticks_to_send(
        lambda _, spine: 2000 if spine else 300, least_chunk_bytes=LEAST_CHUNK_BYTES, pipes=pipes
    )
    slow, *fast = (pipe.chunks for pipe in sorted(pipes.values(), key=lambda pipe: pipe.rate))
    assert max(*slow, *(chunks[0] for chunks in fast)) < 2 * LEAST_CHUNK_BYTES
    assert all(max(chunks) > 3 * LEAST_CHUNK_BYTES for chunks in fast)
    assert ARRAY.nbytes / ticks > 0.85 * 4300


def test_a_path_dials_its_next_peer_with_the_last_chunk_for_the_present_one():
    pipes = {}
    wiring = Wiring(lambda *key: pipes.setdefault(key, Pipe(0)), None, Counter(), TICK_S, LEAST_CHUNK_BYTES)
    dispatcher = Dispatcher(FakeContext(0, describe(8, "adaptive")), wiring)
    dispatcher.consult([1, 3, 5, 7], 0)
    dispatcher.post([(peer, 0, framing.FlowMessage(0, np.zeros(100_000, "u1"))) for peer in (1, 3, 5, 7)])
    assert len(dispatcher.deal(0, [1])[0]) == 3
    waiting = [peer for (peer, *_), pipe in pipes.items() if not pipe.chunks]
    assert len(waiting) == 3 and len(set(waiting)) == 1


def test_looks_are_wanted_only_while_a_free_path_awaits_an_arrival():
    pipes = {}
    wiring = Wiring(lambda *key: pipes.setdefault(key, Pipe(0)), None, Counter(), TICK_S, LEAST_CHUNK_BYTES)
    dispatcher = Dispatcher(FakeContext(0, describe(4, "adaptive")), wiring)
    dispatcher.consult([1], 0)
    dispatcher.post([(1, 0, framing.FlowMessage(0, np.zeros(400_000, "u1")))])
    wanted = []
    for tick in range(3):
        dispatcher.deal(tick * TICK_S, [1])
        wanted.append(dispatcher.expectant)
        for pipe in pipes.values():
            pipe.arrived = pipe.queued_bytes
    assert wanted == [False, True, False] and not dispatcher.owed()


@pytest.mark.parametrize("deaf", [1, 3])
def test_a_peer_that_does_not_read_holds_up_no_other_for_long(deaf):
    ticks, _ = ticks_to_send(lambda peer, _: 0 if peer == deaf else 2000, (1, 3), [4 - deaf])
    assert ticks * TICK_S < lanes.LONGEST_WAIT_S + 0.5


@pytest.mark.parametrize("samples", [1, 2, 5, 40])
def test_a_round_trip_is_that_of_the_new_samples_alone(samples):
    smoothed = stale = 50_000
    for _ in range(samples):
        smoothed += (12_000 - smoothed) / 8
    assert recent_trip(stale, smoothed, samples) == pytest.approx(12_000)
    assert recent_trip(stale, stale, 0) == 0
    assert recent_trip(0, 12_000, samples) == 12_000  # TCP's first sample is its average.


def test_each_serial_is_new_once():
    serials = framing.Serials()
    assert [serials.is_new(n) for n in (2, 2, 1, 1, 2, 4, 3, 4)] == [1, 0, 1, 0, 0, 1, 1, 0]


def test_a_chunk_that_stalls_halfway_is_sent_again_and_its_rest_harms_nothing(monkeypatch):
    write, stalled = connections.OutgoingConnection.write, [True]

    def write_a_little(connection):
        if connection.port not in (0x6000, 0x6001) or not stalled:
            write(connection)
        elif connection.written_bytes < 1000 and connection._queue:
            count = connection.socket.send(connection._queue[0][:500])
            connection.written_bytes += count
            if rest := connection._queue.popleft()[count:]:
                connection._queue.appendleft(rest)

    monkeypatch.setattr(connections.OutgoingConnection, "write", write_a_little)
    with loopback_ranks(2, "adaptive") as (sender, receiver):
        sender.send(ARRAY, 1)
        received = receiver.recv(0)
        assert np.array_equal(received, ARRAY)
        received[:] = -1
        stalled.clear()
        sender.close()
        eventually(lambda: not receiver._transport._receiver.connections)
        assert (received == -1).all() and receiver.stats()["bytes_received"] == ARRAY.nbytes


def test_acknowledgements_do_not_keep_the_detour_of_the_handshake():
    with loopback_ranks(2, "adaptive") as (sender, receiver):
        listener = receiver._transport._listener
        eventually(lambda: listener.getsockopt(socket.IPPROTO_IP, socket.IP_TOS))
        sender.send(ARRAY, 1)
        receiver.recv(0)
        assert [each.detour.taken for each in receiver._transport._receiver.connections] == [False] * 3


@pytest.mark.parametrize("mode", ["split", "adaptive"])
def test_a_narrow_path_gets_short_packets_until_it_is_wide_again(mode):
    with loopback_ranks(2, mode) as ranks:
        context = ranks.contexts[0]
        even = context.description
        narrow, *wide = even.routes[0].paths

        def segments_after_a_send(description):
            context.description, outgoing = description, ranks[0]._transport._all_outgoing
            before = {each: each.queued_bytes for each in outgoing()}
            ranks[0].send(ARRAY, 1)
            ranks[1].recv(0)
            used = [each for each in outgoing() if each.queued_bytes > before.get(each, 100)]
            return sorted(each.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) for each in used)

        uneven = dataclasses.replace(even, routes=(Route("leaf1", "leaf2", (narrow, *wide * 10)),))
        shortest, *others = segments_after_a_send(uneven)
        assert shortest <= 1460 < min(others)
        assert min(segments_after_a_send(even)) > 1460


def test_an_array_is_the_callers_again_before_most_of_it_has_been_cut(monkeypatch):
    write, blocked = connections.OutgoingConnection.write, [True]
    monkeypatch.setattr(connections.OutgoingConnection, "write", lambda self: blocked or write(self))
    with loopback_ranks(2, "adaptive") as (sender, receiver):
        array = ARRAY.copy()
        sender.send(array, 1)
        array[:] = -1
        blocked.clear()
        assert np.array_equal(receiver.recv(0), ARRAY)


def test_a_routine_look_passes_over_a_leaf_whose_paths_are_all_full():
    pipes, counters = {}, Counter()
    wiring = Wiring(lambda _, ports, __: pipes.setdefault(ports, Pipe(0)), None, counters, TICK_S, 50_000)
    dispatcher = Dispatcher(FakeContext(0, describe(4, "adaptive")), wiring)
    dispatcher.consult([1], 0)
    dispatcher.post([(1, 0, framing.FlowMessage(0, ARRAY))])
    assert len(dispatcher.deal(0, [1])[0]) == 3
    assert [pipe.queued_bytes for pipe in pipes.values()] == pytest.approx([25_000, 50_000, 75_000], rel=0.04)
    for pipe in pipes.values():
        pipe.arrived = pipe.queued_bytes
    assert dispatcher.deal(0.1, [1], rested_s=0.01)[0] == []
    assert len(dispatcher.deal(0.1, [1])[0]) == 3


def test_a_piece_that_trickles_in_shows_progress_before_it_would_wake_the_reader(monkeypatch):
    write, allowed = connections.OutgoingConnection.write, [5000]

    def write_what_is_allowed(connection):
        if not allowed:
            write(connection)
        while allowed and connection._queue and connection.written_bytes < allowed[0]:
            count = connection.socket.send(connection._queue[0][: allowed[0] - connection.written_bytes])
            connection.written_bytes += count
            if rest := connection._queue.popleft()[count:]:
                connection._queue.appendleft(rest)

    monkeypatch.setattr(connections.OutgoingConnection, "write", write_what_is_allowed)
    with loopback_ranks(2, "ecmp") as (sender, receiver), ThreadPoolExecutor() as pool:
        sending = pool.submit(sender.send, ARRAY, 1)
        for allowed[0] in (5000, 5001):
            eventually(lambda: receiver._transport.bytes_moved() == allowed[0])
        assert [each.wakes_at_bytes for each in receiver._transport._receiver.connections] == [
            connections.WAKE_BYTES
        ]
        allowed.clear()
        assert np.array_equal(receiver.recv(0), ARRAY)
        sending.result()


def test_a_connection_is_watched_for_room_only_once_more_waits_for_it(monkeypatch):
    held_bytes, unsent = connections.OutgoingConnection._held_bytes, [0]
    monkeypatch.setattr("switchsum.hostlib.flows.transport.DEAL_S", 600)
    monkeypatch.setattr(
        connections.OutgoingConnection, "_held_bytes", lambda *args: unsent[0] or held_bytes(*args)
    )
    with loopback_ranks(2, "adaptive") as (sender, receiver):
        transport = sender._transport

        def watched_after_posting(size):
            transport.post([(1, framing.FlowMessage(0, np.zeros(size, "u1")))])
            return list(map(transport._poller.awaits_room, transport._all_outgoing()))

        sender.send(np.zeros(30_000, "u1"), 1)
        receiver.recv(0)
        with transport.changed:
            unsent[0] = 1 << 20
            assert watched_after_posting(30_000) == [False] * 3
            assert watched_after_posting(900_000) == [True] * 3
            unsent[0] = 0
        assert [receiver.recv(0).size for _ in range(2)] == [30_000, 900_000]
