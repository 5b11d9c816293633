"""The gate of one agent, as the daemon's other threads use it. It lives as long as that agent, on one token."""

import asyncio
import os
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from kvpool.protocol import deadlines
from kvpool_common.address import Address
from kvpool_common.process import start_vital_thread
from kvpool_sidecar.transport.gate import handshake
from kvpool_sidecar.transport.gate.seccomp import TrappedProcess
from kvpool_sidecar.transport.gate.sockaddr import SocketAddress
from kvpool_sidecar.transport.gate.sockets import AgentSockets, new_socket

_KNOWN_SECONDS = 30.0  # since its last READ; the agent keeps its connection for longer
_MAX_PORTS = 64


class _KnownAgent(NamedTuple):
    ports: list[Address]
    used_at: float


class _RecentAgents:
    """By name, the least recently used first."""

    def __init__(self) -> None:
        self.agents: OrderedDict[str, _KnownAgent] = OrderedDict()

    def note(self, name: str, ports: list[Address]) -> None:
        self.expire()
        self.agents[name] = _KnownAgent(ports, time.monotonic())
        self.agents.move_to_end(name)

    def expire(self) -> None:
        while self.agents and time.monotonic() - next(iter(self.agents.values())).used_at >= _KNOWN_SECONDS:
            self.agents.popitem(last=False)


class Gate:
    """The agent sends what the gate needs through `channel`. `is_current` is false once the token has changed."""

    def __init__(self, channel: socket.socket, own: handshake.Secret, is_current: Callable[[], bool]) -> None:
        self._own = own
        self._sockets = AgentSockets(own, is_current=is_current, agent_at=self._agent_at)
        self._lock = threading.Lock()
        self._known, self._readers = _RecentAgents(), _RecentAgents()  # those that ours reads from, and its readers
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve(channel))
        self._ended = threading.Event()
        start_vital_thread("gate", self._run)

    def ports(self) -> list[Address]:
        return self._sockets.addresses()

    def introduce(self, agent: str, ports: Sequence[Address], *, must_answer: bool) -> None:
        """Let our agent connect to those of a peer's ports that answer a knock. Raises OSError if none does, but must.

        A connect to a silent port would hold up all of the agent's transfers. A knock holds up only this thread.
        """
        with self._lock:
            self._known.expire()
            if known := self._known.agents.get(agent):
                self._known.note(agent, known.ports)
                return
        failures = asyncio.run(self._knock_at_all(agent, ports[:_MAX_PORTS]))
        answering = [port for port, failure in failures.items() if failure is None]
        if must_answer and not answering:
            raise ConnectionError(next(iter(failures.values()), "it names no port for NIXL"))
        with self._lock:
            self._known.note(agent, answering)

    def expect_reader(self, agent: str, ports: Sequence[Address]) -> None:
        """Let our agent connect back to one that is about to READ from it.

        UCX answers on the reader's connection only while both ends have counted their connections alike. After a
        restart at the same port they have not.
        """
        with self._lock:
            self._readers.note(agent, list(ports[:_MAX_PORTS]))

    def forget(self, agent: str) -> None:
        """Knock again before the next READ."""
        with self._lock:
            self._known.agents.pop(agent, None)

    def close(self) -> None:
        """Return once the ports are free."""
        self._loop.call_soon_threadsafe(self._serving.cancel)
        self._ended.wait()
        self._loop.close()

    def _agent_at(self, port: Address) -> str | None:
        with self._lock:
            agents = [*self._known.agents.items(), *self._readers.agents.items()]
        # A port may have passed from one agent to the next.
        return max(((each.used_at, name) for name, each in agents if port in each.ports), default=(0, None))[1]

    async def _knock_at_all(self, agent: str, ports: Sequence[Address]) -> dict[Address, str | None]:
        secret = self._own._replace(agent=agent)
        return dict(zip(ports, await asyncio.gather(*(_knock(port, secret) for port in ports)), strict=True))

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._serving)
        self._ended.set()

    async def _serve(self, channel: socket.socket) -> None:
        sent = asyncio.Event()
        self._loop.add_reader(channel, sent.set)
        await sent.wait()
        self._loop.remove_reader(channel)
        _, fds, _, _ = socket.recv_fds(channel, 1, 2, socket.MSG_CMSG_CLOEXEC)
        try:
            if len(fds) == 2:  # or else the agent fails, and says why on its own channel
                await self._sockets.serve(TrappedProcess(*fds))
        finally:
            for fd in fds:
                os.close(fd)


async def _knock(port: Address, secret: handshake.Secret) -> str | None:
    """Return why it failed."""
    address = SocketAddress(*port)
    try:
        with new_socket(address) as connection:
            async with asyncio.timeout(deadlines.GATE_KNOCK):
                await asyncio.get_running_loop().sock_connect(connection, address.to_python())
                await handshake.knock(connection, secret)
    except TimeoutError:
        return f"its NIXL port {port} does not answer"
    except OSError as error:
        return f"its NIXL port {port} refuses ({error})"
    return None
