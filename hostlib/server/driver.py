"""The tenant's server: `python -m switchsum.hostlib.server JOB_FILE`. It serves runs until eviction."""

from __future__ import annotations

import argparse
import contextlib
import math
import secrets
import selectors
import socket
import sys
import time
from pathlib import Path
from typing import Any

from switchsum.hostlib.description import MAX_RANKS, server_report_path, write_json
from switchsum.hostlib.errors import EvictedError, JobError, SwitchsumError
from switchsum.hostlib.protocol.exchanges import TRAIN
from switchsum.hostlib.protocol.messages import Message
from switchsum.hostlib.protocol.rendezvous import Rendezvous
from switchsum.hostlib.sockets.channel import MAX_MESSAGE_BYTES, Channel
from switchsum.hostlib.sockets.datagrams import TRAIN_MBIT, Datagrams
from switchsum.hostlib.sockets.detours import LOOK_EVERY_S, STIRRED_S
from switchsum.hostlib.watch import Watch

TICK_S = 0.1
IDLE_TICK_S = 0.5
REPORT_EVERY_S = 0.25
HELLO_BYTES = 4096
LINGER_S = 10.0  # For a stranger to say hello, or a dismissed rank to read why and close.


class Server:
    """Sockets and a clock around a `Rendezvous` and its current `ServerCore`."""

    def __init__(self, job_file: Path) -> None:
        self._watch = Watch(job_file)
        description = self._watch.current()
        self._datagrams = Datagrams(
            description.server, description.server_port, description.multipath, description.link_mbit
        )
        address = (description.server.address, description.server_port)
        try:
            self._listener = socket.create_server(address, backlog=MAX_RANKS)
        except OSError as error:
            raise JobError(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None
        self._listener.setblocking(False)
        self._adaptive = description.adaptive
        self._stirred_at = -math.inf
        self._rendezvous = Rendezvous(description, self._send, self._hang_up, lambda: secrets.randbits(32))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._datagrams.socket, selectors.EVENT_READ)
        self._close_by: dict[Channel, float] = {}
        self._channels: set[Channel] = set()
        self._dismissed: set[Channel] = set()
        self._reported: dict[str, Any] = {}
        self._reported_at = 0.0
        self._started_cpu_s = time.process_time()

    def serve(self) -> None:
        ticked_at = -math.inf
        while True:
            now = time.monotonic()
            if now >= ticked_at + self._tick_s(now):
                try:
                    self._tick(now)
                except EvictedError:
                    self._rendezvous.dismiss({"type": "evicted"})
                    return
                ticked_at = now
            for key, _ in self._selector.select(ticked_at + self._tick_s(now) - now):
                if key.fileobj is self._datagrams.socket:
                    self._merge()
                elif key.fileobj is self._listener:
                    self._accept()
                else:
                    self._converse(key.data)

    def _tick_s(self, now: float) -> float:
        if self._adaptive and now < self._stirred_at + STIRRED_S:
            return LOOK_EVERY_S
        return TICK_S if self._channels else IDLE_TICK_S

    def _merge(self) -> None:
        for to, packets in self._rendezvous.merge(self._datagrams.receive()):
            self._datagrams.send(packets, to)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            channel = Channel(self._listener.accept()[0], HELLO_BYTES, self._adaptive)
            self._selector.register(channel.socket, selectors.EVENT_READ, channel)
            self._channels.add(channel)
            self._stirred_at = time.monotonic()
            self._close_by[channel] = self._stirred_at + LINGER_S

    def _converse(self, channel: Channel) -> None:
        if channel.backlogged:
            channel.flush()
            if not channel.backlogged:
                self._selector.modify(channel.socket, selectors.EVENT_READ, channel)
        now = self._stirred_at = time.monotonic()
        for message, data in channel.receive():
            if channel in self._dismissed:
                break
            self._rendezvous.receive(channel, message, data, now)
            if self._rendezvous.knows(channel):
                channel.limit_bytes = MAX_MESSAGE_BYTES
                self._close_by.pop(channel, None)
            elif message["type"] == "bye":  # Whoever sees the rank end must find its counters.
                self._report(now)
                channel.ended = True
        if self._rendezvous.supplied:
            self._merge()
        if channel.ended:
            self._rendezvous.disconnected(channel, now)
            self._close(channel)

    def _send(self, channel: Channel, message: Message, data: bytes) -> None:
        channel.send(message, data)
        self._stirred_at = time.monotonic()
        if channel.backlogged:
            self._selector.modify(channel.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, channel)

    def _hang_up(self, channel: Channel) -> None:
        """The rank closes first: closing on unread data would reset the connection and lose our words."""
        self._dismissed.add(channel)
        self._close_by[channel] = time.monotonic() + LINGER_S

    def _close(self, channel: Channel) -> None:
        self._selector.unregister(channel.socket)
        channel.socket.close()
        self._close_by.pop(channel, None)
        self._channels.discard(channel)
        self._dismissed.discard(channel)

    def _tick(self, now: float) -> None:
        self._watch.check_admitted()
        description = self._rendezvous.description = self._watch.current()
        self._rendezvous.stripe = 1 if 0 < description.link_mbit < TRAIN_MBIT else TRAIN
        self._rendezvous.tick(now)
        for channel in self._channels:
            if channel.detour:
                channel.detour.look()
        for channel in [channel for channel, deadline in self._close_by.items() if now > deadline]:
            self._close(channel)
        if now - self._reported_at >= REPORT_EVERY_S:
            self._report(now)

    def _report(self, now: float) -> None:
        report = self._rendezvous.report()
        if report != self._reported:
            self._reported, self._reported_at = report, now
            with contextlib.suppress(OSError):  # A read-only folder costs the report, not the job.
                cpu_s = time.process_time() - self._started_cpu_s
                extras = {"cpu_s": cpu_s, "admission": self._watch.current().admission}
                write_json(server_report_path(self._watch.path), report | extras)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m switchsum.hostlib.server", description=__doc__)
    parser.add_argument("job_file", type=Path, help="the tenant's job description")
    try:
        Server(parser.parse_args().job_file).serve()
    except SwitchsumError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
