"""Flows over real TCP on loopback."""

import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.labs import eventually
from support.loopback_flows import FakeContext, describe, loopback_ranks
from switchsum.hostlib import errors
from switchsum.hostlib.description import MULTIPATH_MODES
from switchsum.hostlib.flows import Flows, collectives, framing, mailbox, transport

ALLREDUCES = [Flows.ring_allreduce, Flows.halving_doubling_allreduce]


def noise(seed, count):
    return np.random.default_rng(seed).standard_normal(count, dtype=np.float32)


@pytest.mark.parametrize("mode", MULTIPATH_MODES)
def test_arrays_arrive_in_order_with_their_shapes_and_types(mode):
    arrays = [
        noise(0, 3_000_001),
        np.array(7, np.int8),
        np.zeros((0, 3)),
        np.arange(60_000, dtype=">i4").reshape(200, 300).T[::2],
        np.array([True, False]),
        np.array(["leaf", "spine"]),
        np.array(["2020-01-01"], "datetime64[ns]"),
    ]
    with loopback_ranks(2, mode) as (first, second):
        for array in arrays:
            first.send(array, 1)
        for array in arrays:
            np.testing.assert_array_equal(second.recv(0), array, strict=True)
        assert first.stats()["connections"] == (3 if mode in ("split", "adaptive") else 1)


def test_the_sender_may_change_its_array_at_once():
    with loopback_ranks(2) as ranks:
        for to in (0, 1):
            array = np.ones(4_000_000)
            ranks[0].send(array, to)
            array[:] = 0
            assert ranks[to].recv(0).all()


def test_tags_and_threads_do_not_mix():
    def converse(tag):
        for step in range(50):
            first.send(np.full(step * 300 + 1, tag * 100 + step), 1, tag)
        return [int(second.recv(0, tag).mean()) for _ in range(50)]

    with loopback_ranks(2) as (first, second), ThreadPoolExecutor(4) as pool:
        heard = list(pool.map(converse, range(4)))
    assert heard == [list(range(tag * 100, tag * 100 + 50)) for tag in range(4)]


def test_recv_any_takes_the_oldest_message():
    with loopback_ranks(3) as ranks:
        for source in (2, 1):
            ranks[source].exchange([(0, np.array(source))], tag=5)
            ranks[source].send(np.array(0), 0)
            ranks[0].recv(source)
        assert [ranks[0].recv_any(5), ranks[0].recv_any(5)] == [(2, 2), (1, 1)]


def test_a_timeout_names_the_rank_and_loses_nothing():
    with loopback_ranks(3) as ranks:
        ranks[1].send(np.array(1), 0)
        with pytest.raises(errors.DeadlineError, match=r"rank 2 \(h3\)"):
            ranks[0].exchange(sources=[1, 2], timeout=0.2)
        ranks[2].send(np.array(2), 0)
        assert ranks[0].exchange(sources=[1, 2]) == [1, 2]


def test_alltoall_of_unequal_chunks():
    def chunk(source, target):
        return noise(source * 10 + target, 9000 * source + 4000 * target)

    with loopback_ranks(5) as ranks:
        results = ranks.each(lambda flows, rank: flows.alltoall([chunk(rank, to) for to in range(5)]))
    for rank, received in enumerate(results):
        assert all(np.array_equal(received[source], chunk(source, rank)) for source in range(5))


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 3, 100_003])
def test_broadcast_fills_a_strided_view(size, count):
    arrays = [noise(rank, 2 * count) for rank in range(size)]
    with loopback_ranks(size) as ranks:
        ranks.each(lambda flows, rank: flows.broadcast(arrays[rank][::2], size - 1))
    for rank, array in enumerate(arrays):
        assert np.array_equal(array[::2], noise(size - 1, 2 * count)[::2])
        assert np.array_equal(array[1::2], noise(rank, 2 * count)[1::2])


def test_a_wrong_array_in_a_broadcast_fails_only_its_rank():
    def take_part(flows, rank):
        if rank != 2:
            return flows.broadcast(np.full(50_000, rank), 3).mean()
        with pytest.raises(errors.MismatchError, match=r"int64\[50000\].*float64\[4\]"):
            flows.broadcast(np.zeros(4), 3)

    with loopback_ranks(4) as ranks:
        assert ranks.each(take_part) == [3, 3, None, 3]


@pytest.mark.parametrize("allreduce", ALLREDUCES)
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 8])
def test_allreduce_is_right_and_bit_identical(allreduce, size):
    with loopback_ranks(size) as ranks:
        for count in (0, 1, 5, 70_001):
            means = ranks.each(lambda flows, rank, n=count: allreduce(flows, noise(rank, n), "mean"))
            assert len({mean.tobytes() for mean in means}) == 1
            expected = np.mean([noise(rank, count) for rank in range(size)], axis=0)
            np.testing.assert_allclose(means[0], expected, atol=1e-5)
        grid = np.arange(12).reshape(3, 4)
        sums = ranks.each(lambda flows, rank: allreduce(flows, (grid + rank).T))
        assert all(np.array_equal(total, size * grid.T + sum(range(size))) for total in sums)


@pytest.mark.parametrize("allreduce", ALLREDUCES)
@pytest.mark.parametrize("odd", [0, 3, 5])
def test_on_a_mismatch_every_rank_raises_and_the_job_goes_on(allreduce, odd):
    def take_part(flows, rank):
        array = np.ones(101 if rank == odd else 100)
        with pytest.raises(errors.MismatchError, match=r"float64\[101\]"):
            allreduce(flows, array)
        assert (array == 1).all()
        return allreduce(flows, np.ones(3)).tolist()

    with loopback_ranks(6) as ranks:
        assert ranks.each(take_part) == [[6, 6, 6]] * 6


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("dtype", ["f4", ">f8"])
def test_a_ring_of_halved_chunks_gives_the_bits_of_whole_ones(size, dtype, monkeypatch):
    def take_part(flows, rank):
        before = flows.stats()["messages_sent"]
        mean = flows.ring_allreduce(noise(rank, 1003).astype(dtype), "mean")
        return mean.tobytes(), flows.stats()["messages_sent"] - before

    with loopback_ranks(size) as ranks:
        ((bits, messages),) = set(ranks.each(take_part))
        assert messages == 2 * (size - 1)
        monkeypatch.setattr(collectives, "HALVED_CHUNK_BYTES", 100)
        assert ranks.each(take_part) == [(bits, 2 * messages)] * size


@pytest.mark.parametrize("rates", [(25, 25, 25), (25, 200, 200), (200, 200, 200)])
def test_a_ring_halves_shorter_chunks_on_slow_links_even_if_only_some_ranks_know_of_them(rates):
    def take_part(flows, rank):
        total = flows.ring_allreduce(np.arange(30_001.0) * (rank + 1))
        assert (total == np.arange(30_001.0) * 6).all()
        return flows.stats()["messages_sent"]

    with loopback_ranks(3) as ranks:
        for context, mbit in zip(ranks.contexts, rates, strict=True):
            context.description = dataclasses.replace(context.description, words=32, slowest_mbit=mbit)
        assert sum(ranks.each(take_part)) == 4 * (3 + rates.count(25))


@pytest.mark.parametrize(
    ("mode", "mtus", "first_parts"),
    [
        ("split", (9000, 9000), [3 * 8820] * 2),
        ("spray", (9000, 1500), [4 * 8820, 27 * 1320]),
        ("adaptive", (0, 9000), [35_000, 3 * 8820]),
        ("split", (60_000, 100), [35_000] * 2),
    ],
)
def test_a_ring_cuts_a_chunk_at_whole_packets_where_that_is_near_half(mode, mtus, first_parts, monkeypatch):
    post, sizes = Flows._post, {0: [], 1: []}

    def noting(flows, batch):
        sizes[flows._context.rank] += [message.array.nbytes for _, message in batch]
        return post(flows, batch)

    monkeypatch.setattr(Flows, "_post", noting)
    with loopback_ranks(2, mode) as ranks:
        for context, mtu in zip(ranks.contexts, mtus, strict=True):
            context.description = dataclasses.replace(context.description, mtu=mtu, slowest_mbit=25)
        for total in ranks.each(lambda flows, rank: flows.ring_allreduce(noise(rank, 35_000))):
            assert np.array_equal(total, noise(0, 35_000) + noise(1, 35_000))
    assert [sizes[rank][:2] for rank in (0, 1)] == [[first, 70_000 - first] for first in first_parts]


@pytest.mark.parametrize(
    "counts", [(9, 900), (900, 901), (900, 9, 9, 9), (900, 900, 9, 900), (9, 900, 0, 901)]
)
def test_ranks_that_would_cut_a_ring_differently_all_raise_and_leave_no_message(counts, monkeypatch):
    monkeypatch.setattr(collectives, "HALVED_CHUNK_BYTES", 100)

    def take_part(flows, rank):
        array = np.ones(counts[rank])
        with pytest.raises(errors.MismatchError, match=r"asked for .*\], and rank .*\]$"):
            flows.ring_allreduce(array)
        assert (array == 1).all()
        return set(flows.ring_allreduce(np.ones(900))), flows.stats()["backlog_bytes"]

    with loopback_ranks(len(counts)) as ranks:
        assert ranks.each(take_part) == [({len(counts)}, 0)] * len(counts)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda flows: flows.send([1], 1), "not list"),
        (lambda flows: flows.send(np.array([None]), 1), "of object"),
        (lambda flows: flows.send(np.ma.array([1]), 1), "mask"),
        (lambda flows: flows.send(np.ones(1), 2), "0 to 1"),
        (lambda flows: flows.send(np.ones(1), 1, tag=-1), "tag is -1"),
        (lambda flows: flows.recv(1, timeout=float("nan")), "timeout is nan"),
        (lambda flows: flows.alltoall([np.ones(1)]), "each of the 2 ranks"),
        (lambda flows: flows.broadcast(np.broadcast_to(1, 3), 1), "read-only"),
        (lambda flows: flows.ring_allreduce(np.ones(1, int), "mean"), "mean of int64"),
        (lambda flows: flows.ring_allreduce(np.ones(1), "max"), "'max'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(call, cause):
    with loopback_ranks(2) as (flows, _):
        with pytest.raises(errors.ArgumentError, match=cause):
            call(flows)
        assert flows.stats()["messages_sent"] == 0


@pytest.mark.parametrize("mode", MULTIPATH_MODES)
def test_data_sent_just_before_closing_arrives_run_after_run(mode):
    for run in range(12):  # More runs than there are spare ports, so TIME_WAIT would show.
        with loopback_ranks(2, mode, run=run) as (first, second):
            first.send(noise(run, 500_000), 1)
            first.close(True)
            assert np.array_equal(second.recv(0), noise(run, 500_000))
            for call in (lambda: second.recv(0), second.recv_any, lambda: second.send(np.ones(1), 0)):
                with pytest.raises(errors.PeerError, match=r"rank 0 \(h1\).* left"):
                    call()
            with pytest.raises(errors.ClosedError):
                first.recv(1)


def test_a_rank_that_left_without_a_word_is_named(monkeypatch):
    monkeypatch.setattr(transport, "START_GRACE_S", 0.1)
    with loopback_ranks(2) as (first, second):
        first.close(True)
        with pytest.raises(errors.PeerError, match=r"rank 0 \(h1\) has left"):
            second.recv(0)


@pytest.fixture
def checks(monkeypatch):
    """Grows each time that a waiting call looks whether its job has failed."""
    seen, check = [], FakeContext.check
    monkeypatch.setattr(FakeContext, "check", lambda *given, **named: seen.append(check(*given, **named)))
    return seen


def test_a_send_waits_for_a_rank_that_is_still_starting(checks):
    description = describe(2)
    first = Flows(FakeContext(0, description))
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(first.send, np.arange(3), 1)
        eventually(lambda: len(checks) >= 4)
        assert not sent.done()
        second = Flows(FakeContext(1, description))
        sent.result()
    assert second.recv(0).tolist() == [0, 1, 2]
    first.close(True)
    second.close(True)


def test_the_jobs_failure_ends_a_wait(checks):
    with loopback_ranks(2) as ranks, ThreadPoolExecutor() as pool:
        waiting = pool.submit(ranks[0].recv, 1)
        eventually(lambda: len(checks) >= 4)
        ranks.contexts[0].failure = errors.EvictedError("evicted")
        with pytest.raises(errors.EvictedError):
            waiting.result()


def test_another_run_or_a_stray_client_is_not_heard():
    description = describe(2)
    old, new = Flows(FakeContext(0, description, run=1)), Flows(FakeContext(1, description, run=2))
    try:
        old.send(np.ones(1), 1)
        with socket.create_connection((description.ranks[1].address, description.flow_port), 10) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\nHost: h2\r\n\r\n")
            assert stray.recv(1) == b""
        with pytest.raises((errors.PeerError, errors.DeadlineError)):
            new.recv(0, timeout=0.3)
        assert (new.stats()["refused"], new.stats()["bytes_received"]) == (2, 0)
    finally:
        old.close(False)
        new.close(False)


def test_a_second_run_on_the_same_host_is_refused():
    with loopback_ranks(1) as ranks, pytest.raises(errors.JobError, match="another run of tenant test"):
        Flows(ranks.contexts[0])


def test_a_full_backlog_holds_the_sender_back_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(mailbox, "BACKLOG_BYTES", 1 << 20)
    with loopback_ranks(2) as (first, second):
        array, sent = np.zeros(1 << 18), 0
        with pytest.raises(errors.DeadlineError):
            for sent in range(1, 200):
                array[:] = sent
                first.exchange([(1, array)], timeout=0.3)
        array[:] = -1
        assert second.stats()["backlog_bytes"] < 2 * array.nbytes
        for number in range(1, sent + 1):
            assert (second.recv(0) == number).all()


def test_a_full_backlog_does_not_block_a_message_that_is_awaited(monkeypatch):
    monkeypatch.setattr(mailbox, "BACKLOG_BYTES", 1)

    def take_part(flows, rank):
        for tag in range(8):
            flows.send(np.full(1 << 19, tag), 1 - rank, tag)
        return [flows.recv(1 - rank, tag)[-1] for tag in reversed(range(8))]

    with loopback_ranks(2) as ranks:
        assert ranks.each(take_part) == [list(range(7, -1, -1))] * 2


def test_later_messages_use_the_ports_of_a_new_description():
    with loopback_ranks(2) as ranks:
        healthy = ranks.contexts[0].description
        degraded = dataclasses.replace(healthy, routes=describe(2, spines=2, first_port=0x6100).routes)
        for description, connections in ((healthy, 3), (degraded, 5), (healthy, 5)):
            ranks.contexts[0].description = description
            ranks[0].send(noise(connections, 100_000), 1)
            assert np.array_equal(ranks[1].recv(0), noise(connections, 100_000))
            assert ranks[0].stats()["connections"] == connections


def test_a_repeated_envelope_is_sent_once():
    with loopback_ranks(2, "ecmp") as (sender, receiver):
        moved = []
        for _ in range(3):
            sender.send(np.zeros((2, 5), "u1"), 1)
            assert receiver.recv(0).shape == (2, 5)
            moved.append(sender._transport.bytes_moved())
        assert list(np.diff(moved)) == [framing.PIECE.size + 10] * 2


@pytest.mark.parametrize("mode", ["split", "adaptive"])
def test_envelopes_stay_apart_when_their_keys_are_used_again(mode):
    lengths = np.random.default_rng(0).integers(0, 4 * framing.KNOWN_ENVELOPES, 3000)
    with loopback_ranks(2, mode) as (sender, receiver):
        for length in lengths:
            sender.send(np.zeros(length, "u1"), 1)
        assert [receiver.recv(0).size for _ in lengths] == list(lengths)


def test_a_piece_whose_envelope_never_came_is_refused(monkeypatch):
    monkeypatch.setattr(framing.HeaderWriter, "pack", lambda *_: framing.PIECE.pack(0, 0, 1, 0, 7, 0))
    with loopback_ranks(2) as (sender, receiver):
        sender.send(np.zeros(1, "u1"), 1)
        with pytest.raises(errors.PeerError, match="envelope that was never sent"):
            receiver.recv(0)


def test_what_a_paused_connection_has_read_ahead_outlasts_reads_of_others(monkeypatch):
    monkeypatch.setattr(mailbox, "BACKLOG_BYTES", 1)
    with loopback_ranks(3, "ecmp") as (receiver, *senders):
        for rank, sender in enumerate(senders, 1):
            sender.exchange([(0, np.full(9, 10 * rank + number)) for number in range(5)])
            eventually(lambda rank=rank: len(receiver._transport._receiver.paused) == rank)
        for rank in (1, 2):
            assert [set(receiver.recv(rank)) for _ in range(5)] == [{10 * rank + n} for n in range(5)]


def test_an_idle_rank_naps_long_and_a_send_ends_that(monkeypatch):
    monkeypatch.setattr(transport, "STIRRED_S", 0.01)
    monkeypatch.setattr(transport, "HOUSEKEEPING_S", 0.001)
    monkeypatch.setattr(transport, "IDLE_HOUSEKEEPING_S", 600)
    with loopback_ranks(2, "ecmp") as (sender, receiver):
        for value in range(2):
            sender.send(np.array(value), 1)
            assert receiver.recv(0) == value
            (connection,) = sender._transport._all_outgoing()
            eventually(lambda c=connection: c.settled and sender._transport._longest_nap_s == 600)
