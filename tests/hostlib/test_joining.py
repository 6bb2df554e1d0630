"""Who is let into a run, when words of ranks that have ended are still on their way."""

import itertools
import random
from collections import deque

import pytest

from support.control import describe
from switchsum.hostlib.protocol.calls import RankCore
from switchsum.hostlib.protocol.congestion import FixedWindow
from switchsum.hostlib.protocol.rendezvous import Rendezvous

END = {"type": "end"}


class Process:
    """A rank, and what its connection holds in each direction."""

    def __init__(self, server, rank):
        self.server, self.up, self.down, self.alive, self.failures = server, deque(), deque(), True, []
        self.core = RankCore(
            server.description, rank, lambda: FixedWindow(8), lambda message, _: self.up.append(message)
        )
        self.core.greet()

    def end(self):
        self.alive = False
        self.up.append(END)

    def deliver(self):
        message = self.up.popleft()
        if message is END:
            self.server.disconnected(self, 0.0)
        else:
            self.server.receive(self, message, b"", 0.0)

    def read(self):
        message = self.down.popleft()
        if message["type"] in ("failed", "refused"):
            self.failures.append(message["why"])
        self.core.hear(message, b"", 0.0)

    def moves(self):
        return [self.deliver] * bool(self.up) + [self.read] * bool(self.down and self.alive)


def new_server(size):
    runs = itertools.count(1)
    return Rendezvous(describe(size), lambda to, sent, _: to.down.append(sent), lambda _: None, runs.__next__)


def play(processes, draw=None, most=1000):
    for _ in range(most):
        if moves := [move for process in processes for move in process.moves()]:
            (draw.choice(moves) if draw else moves[0])()


def assert_one_run(processes):
    assert [process.failures for process in processes] == [[]] * len(processes)
    (run,) = {process.core.run for process in processes}
    assert run is not None and all(process.server.knows(process) for process in processes)


def test_no_run_begins_with_a_rank_that_greeted_and_ended():
    server = new_server(2)
    dead = Process(server, 0)
    dead.end()
    dead.deliver()
    second = Process(server, 1)
    play([second])
    assert second.core.run is None
    server.receive(second, {"type": "ask", "phase": "joining"}, b"", 0.0)
    assert second.down[-1]["missing"] == [0]
    first = Process(server, 0)
    play([first, second])
    assert_one_run([first, second])


def test_an_answer_from_before_a_rank_ended_does_not_count_for_later_ranks():
    server = new_server(2)
    dead = Process(server, 0)
    play([dead])
    dead.end()
    second = Process(server, 1)
    play([second])
    assert second.core.run is None


def test_a_late_greeting_ends_no_run_and_changes_no_counter():
    server = new_server(2)
    dead = Process(server, 0)
    dead.up.append({"type": "abort", "why": "it gave up", "report": {"sent": 0}})
    dead.end()
    live = [Process(server, rank) for rank in range(2)]
    play(live)
    server.receive(live[0], {"type": "report", "report": {"sent": 5}}, b"", 0.0)
    play([dead, *live])
    assert_one_run(live)
    assert server.report()["ranks"][0]["sent"] == 5


def test_a_rank_that_is_started_again_ends_the_run_that_it_was_in():
    server = new_server(2)
    old = [Process(server, rank) for rank in range(2)]
    play(old)
    old[0].alive = False  # Its host went down, and closed nothing.
    play([Process(server, 0), old[1]])
    assert old[1].failures == ["rank 0 (h1) was started again"]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_last_launch_gets_a_run_in_whatever_order_the_earlier_ones_are_heard(size):
    for seed in range(200):
        draw, server, everyone = random.Random(seed), new_server(size), []
        for _ in range(3):
            for process in everyone[-size:]:
                process.end()
            for rank in draw.sample(range(size), size):
                everyone.append(Process(server, rank))
                play(everyone, draw, most=draw.randrange(6))
        play(everyone, draw)
        assert_one_run(everyone[-size:])
