"""Answer the agent's socket calls. All of this runs on the gate's event loop.

At `bind` the daemon makes the socket and shares it with the agent, so the options that UCX then sets reach it. At
`listen` it takes the socket back. `connect` returns only after the handshake, since UCX writes as soon as it can.
Whatever else would make a TCP connection is refused.
"""

import asyncio
import errno
import socket
import struct
from collections.abc import Callable

from kvpool.protocol import deadlines
from kvpool_common.address import Address
from kvpool_sidecar.transport.gate import handshake, sockaddr
from kvpool_sidecar.transport.gate.listener import Caller, Listener
from kvpool_sidecar.transport.gate.seccomp import SystemCall, TrappedProcess
from kvpool_sidecar.transport.gate.sockaddr import SocketAddress

_LENGTH = struct.Struct("I")  # socklen_t


class AgentSockets:
    """`agent_at` names the peer's agent that is known to listen at an address. The agent may connect to no other."""

    def __init__(
        self, own: handshake.Secret, *, is_current: Callable[[], bool], agent_at: Callable[[Address], str | None]
    ) -> None:
        self._own, self._is_current, self._agent_at = own, is_current, agent_at
        self._bound: dict[int, socket.socket] = {}  # by the agent's descriptor, until it listens or connects
        self._listeners: dict[int, Listener] = {}

    def addresses(self) -> list[Address]:
        return [listener.address.public for listener in list(self._listeners.values())]

    async def serve(self, agent: TrappedProcess) -> None:
        """Until cancelled."""
        loop = asyncio.get_running_loop()

        def take_call() -> None:
            try:
                if call := agent.next_call():
                    calls.put_nowait(call)
            except EOFError:
                loop.remove_reader(agent.notifications)

        calls: asyncio.Queue[SystemCall] = asyncio.Queue()
        loop.add_reader(agent.notifications, take_call)
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    tasks.create_task(self._answer(agent, await calls.get(), tasks))
        finally:
            loop.remove_reader(agent.notifications)
            for bound in self._bound.values():
                bound.close()

    async def _answer(self, agent: TrappedProcess, call: SystemCall, tasks: asyncio.TaskGroup) -> None:
        try:
            match call.name:
                case "bind" if address := _read_address(agent, call):
                    self._bind(agent, call, address)
                case "connect" if address := _read_address(agent, call):
                    await self._connect(agent, call, address)
                case "listen" if call.fd in self._bound:
                    self._listen(agent, call, tasks)
                case "accept" | "accept4" if call.fd in self._listeners:
                    self._accept(agent, call)
                case "getsockname" if call.fd in self._listeners:
                    _write_address(agent, call, self._listeners[call.fd].address)
                    agent.succeed(call)
                case "bind" | "connect" | "getsockname":  # of a Unix or netlink socket
                    agent.let_through(call)
                case _:
                    agent.fail(call, errno.EACCES)
        except BlockingIOError:
            agent.fail(call, errno.EAGAIN)
        except OSError as error:
            agent.fail(call, error.errno or errno.ECONNREFUSED)

    def _bind(self, agent: TrappedProcess, call: SystemCall, address: SocketAddress) -> None:
        if earlier := self._bound.pop(call.fd, None):  # the agent has closed that one
            earlier.close()
        with new_socket(address) as ours:
            if address.port:  # or the last agent's connections would keep it from this port for a minute
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            ours.bind(address.to_python())
            agent.replace_socket(call, ours)
            self._bound[call.fd] = ours.dup()
        agent.succeed(call)

    def _listen(self, agent: TrappedProcess, call: SystemCall, tasks: asyncio.TaskGroup) -> None:
        listening = self._bound[call.fd]
        listener = Listener(listening, self._own, self._is_current)
        agent.replace_socket(call, listener.doorbell)
        listening.listen(socket.SOMAXCONN)  # only now, when the agent has let go of it
        del self._bound[call.fd]
        self._listeners[call.fd] = listener
        tasks.create_task(listener.serve())
        agent.succeed(call)

    def _accept(self, agent: TrappedProcess, call: SystemCall) -> None:
        def give(caller: Caller) -> None:
            caller.connection.setblocking(not (call.name == "accept4" and call.arguments[2] & socket.SOCK_NONBLOCK))
            fd = agent.add_socket(call, caller.connection)
            _write_address(agent, call, caller.address)
            agent.succeed(call, fd)

        self._listeners[call.fd].give_next(give)

    async def _connect(self, agent: TrappedProcess, call: SystemCall, address: SocketAddress) -> None:
        with self._bound.pop(call.fd, None) or new_socket(address) as ours:
            # UCX connects to its own port as it starts.
            name = self._own.agent if address.public in self.addresses() else self._agent_at(address.public)
            if name is None or not self._is_current():
                raise ConnectionRefusedError
            # The agent lets go of the socket until the handshake is over, in case a signal ends its call.
            with new_socket(address) as unconnected:
                agent.replace_socket(call, unconnected)
            async with asyncio.timeout(deadlines.GATE_CONNECT):
                await asyncio.get_running_loop().sock_connect(ours, address.to_python())
                await handshake.enter(ours, self._own._replace(agent=name))
            agent.replace_socket(call, ours)
        agent.succeed(call)


def new_socket(address: SocketAddress) -> socket.socket:
    return socket.socket(address.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _read_address(agent: TrappedProcess, call: SystemCall) -> SocketAddress | None:
    pointer, length = call.arguments[:2]
    return SocketAddress.unpack(agent.read(pointer, min(length & 0xFFFFFFFF, sockaddr.MAX_BYTES)))


def _write_address(agent: TrappedProcess, call: SystemCall, address: SocketAddress) -> None:
    pointer, length_pointer = call.arguments[:2]
    if pointer:
        (room,) = _LENGTH.unpack(agent.read(length_pointer, _LENGTH.size).ljust(_LENGTH.size, b"\0"))
        packed = address.pack()
        agent.write(pointer, packed[:room])
        agent.write(length_pointer, _LENGTH.pack(len(packed)))
