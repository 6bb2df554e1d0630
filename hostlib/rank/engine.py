"""A rank on the wall clock: a thread and its sockets."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from switchsum.hostlib.flows.context import Context
from switchsum.hostlib.flows.transport import Transport
from switchsum.hostlib.protocol import kernel
from switchsum.hostlib.protocol.collectives import Caller, Collective
from switchsum.hostlib.protocol.messages import Message
from switchsum.hostlib.protocol.timers import BUSY_MACHINE
from switchsum.hostlib.rank import streams
from switchsum.hostlib.rank.driver import GOODBYE_S, TICK_S, CallFuture, JobOptions, RankDriver
from switchsum.hostlib.sockets.channel import Channel
from switchsum.hostlib.sockets.datagrams import Datagrams
from switchsum.hostlib.sockets.detours import LOOK_EVERY_S
from switchsum.hostlib.sockets.probes import TcpProbes
from switchsum.hostlib.sockets.streaming import Streaming
from switchsum.hostlib.watch import Watch

REDIAL_S, DIAL_S = 0.05, 0.5

# A wake-up costs as much as many packets. While the window keeps the link busy, results may pile up.
NAP_WINDOW, NAP_SHARE, UNSHAPED_SHARE, SHORT_NAP_SHARE = 8, 0.5, 0.7, 0.2
NAP_S, NAP_PACKETS = 0.005, 128  # The longest nap, which grows once more than these are in flight.
STREAM_WINDOW, STREAM_S = 16, 0.04  # The least in flight for C to keep a window moving, and for how long.
AWAITED_IN_C = 3  # Fewer results come in so few turns that the call would cost more than it saves.


class _Latch:
    """Stands in for a blocking call's future. Nobody else sees that, and a real one slows a short call."""

    call: str
    _result: Any = None
    _error: BaseException | None = None

    def __init__(self) -> None:
        self._pending = threading.Lock()
        self._pending.acquire()

    def set_result(self, result: Any) -> None:
        self._result = result
        self._pending.release()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self._pending.release()

    def result(self) -> Any:
        self._pending.acquire()
        if self._error:
            raise self._error
        return self._result


class Engine(RankDriver):
    """Only the engine's thread touches the sockets."""

    _datagrams: Datagrams

    def __init__(self, watch: Watch, rank: int, options: JobOptions) -> None:
        description = watch.current()
        self._server = (description.server.address, description.server_port)
        place, paths = description.ranks[rank], (description.multipath, description.link_mbit)
        self._datagrams = Datagrams(place, description.result_port, *paths)
        self._owned = Datagrams(place, description.server_port if description.peer_words else 0, *paths)
        self._probes = TcpProbes(description.result_port)
        capacity = self._datagrams.capacity(description.packet_bytes)
        try:
            super().__init__(watch, rank, options, BUSY_MACHINE, self._probes, capacity)
        except BaseException:  # A user's rule may fail, and the process connect again.
            self._datagrams.close()
            self._owned.close()
            raise
        self._packet_s = description.packet_s(description.link_mbit)
        self._waker = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._dial()
        try:
            self.run = self._join()
        except BaseException:
            self.alarm.clear()
            self._close()
            raise
        self.thread = threading.Thread(target=self._main, name="switchsum", daemon=True)
        self.thread.start()

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def spawn(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, name="switchsum-task", daemon=True).start()
        return future

    def open_flows(self, context: Context) -> Transport:
        return Transport(context)

    @property
    def in_callback(self) -> bool:
        return threading.current_thread() is self.thread

    def caller(self) -> Caller | None:
        return streams.caller()

    def call(self, collective: Collective) -> Any:
        latch = collective.future = _Latch()
        self._enqueue(collective, self._names)
        return latch.result()

    def abandon(self) -> None:
        """Let go of the sockets, or the parent's death would go unnoticed."""
        super().abandon()
        self._close()

    def _future(self, call: str) -> CallFuture:
        return CallFuture()

    def _send(self, message: Message, data: bytes) -> None:
        self._channel.send(message, data)

    def _wake(self) -> None:
        os.eventfd_write(self._waker, 1)

    def _await_end(self, timeout_s: float | None) -> None:
        self.thread.join(timeout_s)

    def _dial(self) -> None:
        self._channel = Channel(socket.socket(), adaptive=self._adaptive)
        self._channel.socket.connect_ex(self._server)
        self._dialled_at = time.monotonic()
        self.core.greet()

    def _join(self) -> int:
        """No run has begun, so a server that is started again will do."""
        while self.core.run is None:
            channel, now = self._channel, time.monotonic()
            self._tick(now)
            if channel.ended or (channel.backlogged and now - self._dialled_at > DIAL_S):
                channel.socket.close()
                time.sleep(REDIAL_S)
                self._dial()
                continue
            if channel.detour:
                channel.detour.look()
            waiter = select.poll()
            waiter.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.backlogged else 0))
            waiter.poll(1000 * TICK_S)
            channel.flush()
            self._hear(channel.receive())
        return self.core.run

    def _main(self) -> None:
        try:
            self._loop()
        except Exception as error:
            self._end(error)
        else:
            self._end(None)

    def _loop(self) -> None:
        core, datagrams, channel = self.core, self._datagrams, self._channel
        results, control = datagrams.socket.fileno(), channel.socket.fileno()
        gradients, waiter = self._owned.socket.fileno(), select.poll()
        for descriptor in (results, gradients, control, self._waker):
            waiter.register(descriptor, select.POLLIN)
        streaming, tick_at = Streaming(core, datagrams, (control, self._waker), gradients), 0.0
        backlogged = False
        while self._goes_on():
            now = time.monotonic()
            if now >= tick_at:
                tick_at = self._tick(now)
                if channel.detour:
                    channel.detour.look()
                    tick_at = now + LOOK_EVERY_S if core.busy else tick_at
            if core.moving:
                due_at = self._move(streaming, now, tick_at)
            else:  # A short call is mostly such turns, and every rank waits for the slowest.
                due_at = now if core.prepare() else tick_at
            if backlogged != channel.backlogged:
                backlogged = not backlogged
                waiter.modify(control, select.POLLIN | (select.POLLOUT if backlogged else 0))
            for descriptor, _ in waiter.poll(1000 * max(0.0, due_at - time.monotonic())):
                if descriptor == results:
                    core.receive(datagrams.land(core.tables), time.monotonic())
                elif descriptor == gradients:
                    core.peers.serve(self._owned.receive(), time.monotonic())
                elif descriptor == control:
                    channel.flush()
                    self._hear(channel.receive(), channel.ended)
                else:
                    os.eventfd_read(self._waker)
                    tick_at = min(tick_at, now + (LOOK_EVERY_S if channel.detour else TICK_S))
            self._complete()

    def _move(self, streaming: Streaming, now: float, tick_at: float) -> float:
        """One turn while fragments are under way. Returns when the next is due."""
        core = self.core
        self._transmit(now)
        many = core.peers.exchanges or core.data.in_flight >= AWAITED_IN_C
        if core.prepare() or (many and self._stream(streaming, now)):
            return now
        due_at = min(tick_at, core.deadline(now))
        if many and (nap_s := min(self._nap_s(), due_at - now)) > 0:
            time.sleep(nap_s)
        return due_at

    def _stream(self, streaming: Streaming, now: float) -> bool:
        """Leave the windows to C for a while, if they are large or have sent all. Returns whether it has."""
        least = min((worker.in_flight for worker in self.core.workers if worker.in_flight), default=0)
        only_waits = not self.core.data.window_full and not self.core.peers.exchanges
        if (
            least < (AWAITED_IN_C if only_waits else STREAM_WINDOW)
            or not kernel.LIBRARY
            or self._channel.backlogged
        ):
            return False
        streaming.until_s = min(now + STREAM_S, self.core.deadline(now))
        streaming.nap_s = min(NAP_S, SHORT_NAP_SHARE * least * self._pace_s())
        return streaming.run(now, self._to_server, self._to_owners, self._to_ranks)

    def _pace_s(self) -> float:
        """From one result to the next. A round trip includes the last nap, so it counts for less."""
        data = self.core.data
        return self._packet_s or UNSHAPED_SHARE * data.timers.round_trip_s / data.control.window

    def _nap_s(self) -> float:
        data = self.core.data
        if self.core.peers.exchanges:
            # A round trip includes the owner's nap too.
            ahead = min((w.in_flight * w.window_full for w in self.core.workers if w.in_flight), default=0)
            nap_s = min(SHORT_NAP_SHARE * ahead * self._packet_s, NAP_S)
        else:
            # With no more to send, some of those in flight may have been answered already.
            ahead = data.in_flight if data.window_full else data.in_flight // 2 - NAP_WINDOW
            nap_s = min(NAP_SHARE * ahead * self._pace_s(), NAP_S * max(1.0, ahead / NAP_PACKETS))
        return nap_s if ahead >= NAP_WINDOW else 0.0

    def _say_goodbye(self, farewell: Message) -> None:
        """After a plain goodbye the server closes first, once it has stored this rank's counters."""
        self._channel.send(farewell)
        deadline = time.monotonic() + (GOODBYE_S if farewell["type"] == "bye" else 0)
        waiter = select.poll()
        waiter.register(self._channel.socket, select.POLLIN)
        while not self._channel.ended:
            if waiter.poll(1000 * min(LOOK_EVERY_S, max(0.0, deadline - time.monotonic()))):
                if any(self._watch.failure_in(message) for message, _ in self._channel.receive()):
                    break
            elif time.monotonic() >= deadline:
                break
            elif self._channel.detour:
                self._channel.detour.look()

    def _close(self) -> None:
        self._datagrams.close()
        self._owned.close()
        self._channel.socket.close()
        self._probes.close()
        with contextlib.suppress(OSError):
            os.close(self._waker)
        self._waker = -1
