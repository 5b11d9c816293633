"""One of the agent's ports. The daemon accepts on it, and keeps for the agent the callers that pass the handshake.

In place of the listening socket the agent holds a doorbell: a Unix socket with a byte to read for each such caller.
So a stranger does not even wake the agent, and a handshake never waits for an agent that is itself connecting.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from kvpool.protocol import deadlines
from kvpool_sidecar.transport.gate import handshake
from kvpool_sidecar.transport.gate.sockaddr import SocketAddress

MAX_HANDSHAKES = 128  # one more ends the oldest, so that silent callers cannot keep a member out

_MAX_ADMITTED = 128  # that the agent has yet to take
_ACCEPT_RETRY_SECONDS = 0.1
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Caller(NamedTuple):
    connection: socket.socket
    address: SocketAddress


class Listener:
    def __init__(self, listening: socket.socket, secret: handshake.Secret, is_current: Callable[[], bool]) -> None:
        self.address = SocketAddress.from_python(listening.getsockname())
        self._listening, self._secret, self._is_current = listening, secret, is_current
        self._ringer, self.doorbell = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._handshakes: dict[asyncio.Task[None], socket.socket] = {}  # oldest first
        self._admitted: deque[Caller] = deque()

    async def serve(self) -> None:
        """Until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    caller = await self._accept()
                    if len(self._handshakes) >= MAX_HANDSHAKES:
                        oldest = next(iter(self._handshakes))
                        oldest.cancel()
                        await asyncio.wait([oldest])
                    task = tasks.create_task(self._admit(caller))
                    self._handshakes[task] = caller.connection
                    task.add_done_callback(self._turn_away)
                    await asyncio.sleep(0)  # under a flood, accepting never waits
        finally:
            admitted = [caller.connection for caller in self._admitted]
            for each in (self._listening, self._ringer, self.doorbell, *admitted):
                each.close()

    def give_next(self, give: Callable[[Caller], None]) -> None:
        """Raises BlockingIOError, as accept() does, if no caller waits. The caller is kept if `give` raises."""
        if not self._admitted:
            raise BlockingIOError
        give(self._admitted[0])
        with closing(self._admitted.popleft().connection):
            self.doorbell.recv(1)

    async def _accept(self) -> Caller:
        while True:
            try:
                connection, address = await asyncio.get_running_loop().sock_accept(self._listening)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
            else:
                return Caller(connection, SocketAddress.from_python(address))

    async def _admit(self, caller: Caller) -> None:
        try:
            async with asyncio.timeout(deadlines.GATE_ADMIT):
                await handshake.admit(caller.connection, self._secret)
        except OSError:
            return
        if self._is_current() and len(self._admitted) < _MAX_ADMITTED:
            self._admitted.append(caller._replace(connection=socket.socket(fileno=caller.connection.detach())))
            self._ringer.send(b".")

    def _turn_away(self, task: asyncio.Task[None]) -> None:
        with self._handshakes.pop(task) as connection:
            if connection.fileno() >= 0:  # it was not admitted
                # An orderly close would leave a socket in the kernel for a minute, for each stranger.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
