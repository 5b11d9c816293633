"""The `Transport` on NIXL: start an agent, hand it READs, and replace it when it dies, freezes or is stuck.

A READ's future completes only when nothing more can be written for it: the agent said so, or is dead.
"""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from kvpool.protocol import deadlines
from kvpool.protocol.messages import FrameReader, ProtocolError, frame
from kvpool_common.address import Address
from kvpool_common.auth.token import NotAllowed, Token
from kvpool_sidecar.settings import Settings
from kvpool_sidecar.storage.pool_file import PoolFile
from kvpool_sidecar.transport.agent_environment import agent_environment
from kvpool_sidecar.transport.agent_health import AgentEnded, AgentExited, AgentHealth, GateFailed
from kvpool_sidecar.transport.agent_messages import Ended, FromAgent, NoGate, Read, Started
from kvpool_sidecar.transport.base import ReadFailed, RemoteAgent, Spans
from kvpool_sidecar.transport.gate.handshake import Secret
from kvpool_sidecar.transport.gate.thread import Gate
from kvpool_sidecar.transport.ports import reading_instances

# In half-second waits, which unlike the clock do not pass while this process is itself frozen.
_TICK_SECONDS = 0.5
_SILENT_TICKS = deadlines.FROZEN_AGENT / _TICK_SECONDS
_STARTING_TICKS = 60
_STARTING_TICKS_PER_GIB = 4  # registering a pool with an RDMA device pins every page


@dataclass
class SpawnedAgent:
    name: str
    token: str  # all of its connections and leases were granted under this one
    process: subprocess.Popen[bytes]
    channel: socket.socket
    gate: Gate | None


@dataclass
class RunningAgent(SpawnedAgent):
    metadata: bytes
    pool_address: int
    network: str

    def ports(self) -> list[Address]:
        return self.gate.ports() if self.gate else []

    def expect_reader(self, name: str, ports: Sequence[str]) -> None:
        if self.gate:
            self.gate.expect_reader(name, [Address.parse(port) for port in ports])


class NixlTransport:
    def __init__(self, settings: Settings, file: PoolFile, token: Token) -> None:
        self._settings, self._file, self._token = settings, file, token
        self._lock = threading.Lock()
        self._agent: RunningAgent | None = None
        self._reads: dict[int, tuple[float, Future[None]]] = {}
        self._ids = itertools.count(1)
        self._health = AgentHealth(gated=not settings.open_nixl)

    @property
    def trouble(self) -> str | None:
        return self._health.trouble

    @property
    def agent(self) -> RunningAgent | None:
        agent = self._agent
        return agent if agent and agent.process.poll() is None else None

    @property
    def group(self) -> str:
        """Names the sidecars that this one can exchange blocks with. No other should count on its copies."""
        if self.trouble:
            return f"alone at {self._settings.advertised}"
        return "open" if self._settings.open_nixl else "gated"

    def connect(self, remote: RemoteAgent) -> None:
        agent = self._agent
        if agent and agent.gate:
            addresses = [Address.parse(port) for port in remote.ports]
            agent.gate.introduce(remote.name, addresses, must_answer=agent.network == "tcp")

    def forget(self, remote: RemoteAgent) -> None:
        agent = self._agent
        if agent and agent.gate:
            agent.gate.forget(remote.name)

    def read(self, remote: RemoteAgent, spans: Spans) -> Future[None]:
        ended: Future[None] = Future()
        with self._lock:
            if self._agent is None:
                ended.set_exception(ReadFailed("the NIXL agent is not running"))
                return ended
            call = next(self._ids)
            self._reads[call] = time.monotonic(), ended
            try:
                self._agent.channel.sendall(frame(call, Read(remote.name, remote.metadata, spans.tobytes())))
            except OSError:  # part of the frame may have gone out
                with suppress(OSError):
                    self._agent.channel.shutdown(socket.SHUT_RDWR)
        return ended

    def run(self) -> None:
        """The agent dies with the thread that starts it, so this one must last."""
        while True:
            try:
                token = self._token.required(self._settings.listen)
            except NotAllowed as error:
                self._health.note_no_token(error)
                time.sleep(_TICK_SECONDS)
                continue
            why = self._run_one_agent(token)
            time.sleep(self._health.note_end(why, now=time.monotonic()))

    def _run_one_agent(self, token: str) -> Exception:
        with ExitStack() as stack:
            try:
                agent = self._spawn(token, stack)
            except OSError as error:  # out of descriptors or processes
                return error
            try:
                self._listen(agent)
            except AgentEnded as ended:
                why = ended
            # A reader that is killed at full speed can make its source abort. Stopping it first makes that rare.
            agent.process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            agent.process.kill()
            agent.process.wait()
            with self._lock:
                self._agent, reads, self._reads = None, self._reads, {}
        for _, reading in reads.values():
            reading.set_exception(ReadFailed(f"the NIXL agent was replaced, because {why}"))
        return why

    def _spawn(self, token: str, stack: ExitStack) -> SpawnedAgent:
        """What must last as long as the agent goes on `stack`."""
        name = f"agent-{uuid.uuid4().hex}"
        with ExitStack() as agents_ends:

            def new_channel() -> tuple[socket.socket, int]:
                ours, theirs = socket.socketpair()
                return stack.enter_context(ours), agents_ends.enter_context(theirs).fileno()

            channel, channel_fd = new_channel()
            channel.settimeout(_TICK_SECONDS)
            gate, gate_fds = None, []
            if not self._settings.open_nixl:
                gate_channel, gate_fd = new_channel()
                gate = Gate(gate_channel, Secret(token, name), lambda: self._token.is_still(token))
                stack.enter_context(closing(gate))
                gate_fds.append(gate_fd)
            environment = agent_environment(self._settings.advertised.host)
            # Without the gate, a port stays taken for a minute after its agent has died, so each agent takes only one.
            readers = reading_instances(environment.get("UCX_TCP_PORT_RANGE", "")) if gate else 0
            arguments = [name, os.getpid(), self._file.fd, self._file.size, readers, channel_fd]
            arguments.append(gate_fds[0] if gate else "open")
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvpool_sidecar.transport.agent", *map(str, arguments)],
                pass_fds=(self._file.fd, channel_fd, *gate_fds),
                stdin=subprocess.DEVNULL,
                env=environment,
            )
        return SpawnedAgent(name, token, process, channel, gate)

    def _listen(self, agent: SpawnedAgent) -> NoReturn:
        frames: FrameReader[FromAgent] = FrameReader(FromAgent)
        silent, starting_ticks = 0, _STARTING_TICKS + _STARTING_TICKS_PER_GIB * (self._file.size >> 30)
        next_check = 0.0
        while silent < (_SILENT_TICKS if self._agent else starting_ticks):
            try:
                if not (data := agent.channel.recv(1 << 16)):
                    raise AgentExited("the last one exited" if self._agent else "its process exited")
                messages, silent = frames.feed(data), 0
            except TimeoutError:
                messages, silent = [], silent + 1
            except (OSError, ProtocolError) as error:
                raise AgentExited(f"its channel broke: {error}") from error
            for call, message in messages:
                self._take_in(agent, call, message)
            if self._agent and time.monotonic() >= next_check:
                next_check = time.monotonic() + _TICK_SECONDS / 2
                self._check(self._agent)
        raise AgentEnded("the last one froze" if self._agent else "its process froze")

    def _take_in(self, agent: SpawnedAgent, call: int, message: FromAgent) -> None:
        if isinstance(message, Started):
            self._agent = RunningAgent(**vars(agent), **msgspec.structs.asdict(message))
            self._health.note_start(message.network, now=time.monotonic())
        elif isinstance(message, NoGate):
            raise GateFailed(message.error)
        elif isinstance(message, Ended):
            if not call:
                raise AgentEnded(message.error)
            _, reading = self._reads.pop(call)
            if message.error is None:
                reading.set_result(None)
            else:
                reading.set_exception(ReadFailed(message.error))

    def _check(self, agent: RunningAgent) -> None:
        now = time.monotonic()
        if not self._token.is_still(agent.token):  # connections outlive their handshake
            raise AgentEnded("the token has changed")
        if any(now - since > deadlines.STUCK_READ for since, _ in list(self._reads.values())):
            raise AgentEnded("a READ from a stalled peer cannot be cancelled otherwise")
        self._health.note_running(now=now)
