"""What the thread of a rank's flows sleeps on."""

from __future__ import annotations

import os
import select
import socket

from switchsum.hostlib.flows.connections import IncomingConnection, OutgoingConnection

FlowConnection = IncomingConnection | OutgoingConnection


class Poller:
    def __init__(self, listener: socket.socket) -> None:
        self._watched: dict[int, tuple[FlowConnection, int]] = {}  # By descriptor, each with its events.
        self._alarm = open(os.eventfd(0), "wb", buffering=0)  # noqa: SIM115
        self._epoll = select.epoll()
        self._epoll.register(listener, select.EPOLLIN)
        self._epoll.register(self._alarm, select.EPOLLIN)

    def wait(self, timeout_s: float) -> list[tuple[int, int]]:
        """The descriptors that are ready, with their events."""
        return self._epoll.poll(timeout_s)

    def ring(self) -> None:
        """End a `wait`, from any thread."""
        os.eventfd_write(self._alarm.fileno(), 1)

    def take(self, descriptor: int) -> FlowConnection | None:
        """The connection of a descriptor that was ready, if it is one that is still watched."""
        if watched := self._watched.get(descriptor):
            return watched[0]
        if descriptor == self._alarm.fileno():
            os.eventfd_read(descriptor)
        return None

    def watch(self, connection: FlowConnection, mask: int) -> None:
        """For these events, in place of any before. With none, it is forgotten."""
        descriptor = connection.socket.fileno()
        _, old = self._watched.get(descriptor, (None, 0))
        if mask == old:
            return
        if not mask:
            self._epoll.unregister(descriptor)
            del self._watched[descriptor]
        else:
            (self._epoll.modify if old else self._epoll.register)(descriptor, mask)
            self._watched[descriptor] = (connection, mask)

    def await_room(self, connection: OutgoingConnection) -> None:
        self.watch(connection, select.EPOLLIN | select.EPOLLOUT)

    def awaits_room(self, connection: OutgoingConnection) -> bool:
        """Also true of one that has yet to connect. One that was dropped has left its path to others."""
        _, mask = self._watched.get(connection.socket.fileno(), (None, 0))
        return bool(mask & select.EPOLLOUT)

    def close(self) -> None:
        self._epoll.close()
        self._alarm.close()
