"""Keep strangers from filling a port whose connections a library accepts.

gRPC can cap its connections, but at the cap it refuses the newcomer, who may be a member. It also has no way to close
a connection. So a thread finds the port's connections among this process's descriptors, and shuts down those of
strangers: all that have long been silent, and the most silent when there are too many. The library sees a hang-up.
"""

import os
import socket
import stat
import struct
import time
from contextlib import suppress
from typing import NamedTuple

from kvpool_common.address import Address
from kvpool_common.descriptors import note_if_shortage
from kvpool_common.process import start_vital_thread

SILENCE_SECONDS = 120.0  # longer than Kubernetes' API server keeps an idle connection, so that it closes first

_CALM_SECONDS = 0.5
_CROWDED_SECONDS = 0.05
_FULL_SWEEP_SECONDS = 10.0
_LAST_DATA_RECEIVED = struct.Struct("52xI")  # tcpi_last_data_recv of struct tcp_info, in milliseconds


class _TcpConnection(NamedTuple):
    silent_seconds: float
    fd: int
    peer: Address


class Strangers:
    """A connection to `port` is a stranger's until `welcome` names it. About `most` of those may stay."""

    def __init__(self, port: int, *, most: int) -> None:
        self._port, self._most = port, most
        self._welcome: set[Address] = set()
        self._others = 0  # descriptors that were not strangers' at the last sweep

    def start(self) -> None:
        start_vital_thread("strangers", self._watch)

    def welcome(self, peer: Address) -> None:
        self._welcome.add(_normal(peer))

    def sweep(self) -> bool:
        """Return whether the port was crowded."""
        gone, strangers, others = self._welcome.copy(), [], 0
        for fd in _open_fds():
            try:
                connection = self._inspect(fd)
            except OSError as error:  # as a rule it has just ended
                if note_if_shortage(error):  # a member that is overlooked would be forgotten
                    raise
                continue
            if connection:
                gone.discard(connection.peer)
            if connection and connection.peer not in self._welcome:
                strangers.append(connection)
            else:
                others += 1
        self._welcome.difference_update(gone)
        self._others = others
        for rank, stranger in enumerate(sorted(strangers)):
            if rank >= self._most or stranger.silent_seconds > SILENCE_SECONDS:
                self._shut_down(stranger)
        return len(strangers) > self._most

    def _watch(self) -> None:
        crowded, swept_at = False, time.monotonic()
        while True:
            time.sleep(_CROWDED_SECONDS if crowded else _CALM_SECONDS)
            try:
                # Counting is cheap. A sweep takes several system calls for each descriptor.
                crowded = crowded or len(_open_fds()) > self._others + self._most
                if crowded or time.monotonic() - swept_at > _FULL_SWEEP_SECONDS:
                    crowded, swept_at = self.sweep(), time.monotonic()
            except OSError as error:
                note_if_shortage(error)
                crowded = False

    def _inspect(self, fd: int) -> _TcpConnection | None:
        """Return None for a descriptor that has nothing to do with the port."""
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            return None
        with _duplicate(fd) as connection:
            if (peer := self._peer_of(connection)) is None:
                return None
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
        return _TcpConnection(_LAST_DATA_RECEIVED.unpack(info)[0] / 1000, fd, peer)

    def _shut_down(self, stranger: _TcpConnection) -> None:
        with suppress(OSError), _duplicate(stranger.fd) as connection:
            # The number may be another connection's by now, and the stranger may have shown the token.
            if self._peer_of(connection) == stranger.peer and stranger.peer not in self._welcome:
                connection.shutdown(socket.SHUT_RDWR)

    def _peer_of(self, connection: socket.socket) -> Address | None:
        if connection.family not in (socket.AF_INET, socket.AF_INET6) or connection.getsockname()[1] != self._port:
            return None
        return _normal(Address(*connection.getpeername()[:2]))


def _open_fds() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def _duplicate(fd: int) -> socket.socket:
    """The library may close `fd` at any time. A duplicate stays the same connection from its check to its use."""
    duplicate = os.dup(fd)
    try:
        return socket.socket(fileno=duplicate)
    except OSError:
        os.close(duplicate)
        raise


def _normal(address: Address) -> Address:
    """The kernel shows an IPv4 caller of an IPv6 socket as ::ffff:a.b.c.d, and gRPC as a.b.c.d."""
    return Address(address.host.partition("%")[0].removeprefix("::ffff:"), address.port)
