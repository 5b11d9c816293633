"""Loopback ports that stay free until a process that is yet to start, or to restart, listens on them."""

import random
import socket

_PORTS = range(20000, 32000)  # below those that the kernel gives to outgoing connections


class Ports:
    def __init__(self) -> None:
        self._reservations: list[socket.socket] = []

    def take(self) -> int:
        """Return a port that no other `Ports` on this machine will give out."""
        while True:
            port, reservation = random.SystemRandom().choice(_PORTS), socket.socket(type=socket.SOCK_DGRAM)
            try:
                reservation.bind(("127.0.0.1", port))  # the UDP port of the same number serves as a lock
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                reservation.close()
            else:
                self._reservations.append(reservation)
                return port

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.close()
