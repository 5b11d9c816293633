"""The daemon's side of its NIXL agent: start it, hand it READs, and replace it when it dies, freezes or is stuck.

A READ's future completes only when nothing more can be written for it: the agent said so, or is dead.
"""

import itertools
import logging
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

from kvpool.protocol import deadlines
from kvpool.protocol.messages import FrameReader, ProtocolError, frame
from kvpool_common.address import Address
from kvpool_common.auth.token import NotAllowed, Token
from kvpool_common.process import StateLog
from kvpool_sidecar.settings import Settings
from kvpool_sidecar.storage.pool_file import PoolFile
from kvpool_sidecar.transport.agent_environment import agent_environment
from kvpool_sidecar.transport.agent_messages import Ended, FromAgent, NoGate, Read, Started
from kvpool_sidecar.transport.gate.handshake import Secret
from kvpool_sidecar.transport.gate.thread import Gate

# In half-second waits, which unlike the clock do not pass while this process is itself frozen.
_TICK_SECONDS = 0.5
_SILENT_TICKS = deadlines.FROZEN_AGENT / _TICK_SECONDS
_STARTING_TICKS = 60
_STARTING_TICKS_PER_GIB = 4  # registering a pool with an RDMA device pins every page

_SOUND_AFTER_SECONDS = 5.0  # an agent that exits sooner is likely to do so again
_EARLY_EXITS_FORGIVEN = 2
_LONGEST_PAUSE_SECONDS = 30

_ALONE = "so this pod shares nothing with its peers"
_KEEPS_EXITING = f"The NIXL agent keeps exiting, {_ALONE}. Check the sidecar's memory limit and UCX_* variables."


@dataclass
class SpawnedAgent:
    name: str
    token: str  # all of its connections and leases were granted under this one
    process: subprocess.Popen[bytes]
    channel: socket.socket
    gate: Gate | None


@dataclass
class RunningAgent(SpawnedAgent):
    started: Started

    def ports(self) -> list[Address]:
        return self.gate.ports() if self.gate else []


class _AgentEnded(Exception):
    """Says why this agent must go."""


class _AgentExited(_AgentEnded):
    pass


class _NoGate(_AgentEnded):
    pass


class Transport:
    def __init__(self, settings: Settings, file: PoolFile, token: Token) -> None:
        self._settings, self._file, self._token = settings, file, token
        self._lock = threading.Lock()
        self._agent: RunningAgent | None = None
        self._up_since: float | None = None  # of the latest agent
        self._reads: dict[int, tuple[float, Future[str]]] = {}
        self._ids = itertools.count(1)
        self._failures = 0  # in a row
        self._log = StateLog()
        self.trouble: str | None = None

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

    def introduce(self, peer_agent: str, ports: Sequence[str]) -> None:
        """Call this before each READ. Raises OSError or ValueError if the peer's agent cannot be reached."""
        if (agent := self._agent) and agent.gate:
            addresses = [Address.parse(port) for port in ports]
            agent.gate.introduce(peer_agent, addresses, must_answer=agent.started.transport == "tcp")

    def forget(self, peer_agent: str) -> None:
        """A READ from there has failed."""
        if (agent := self._agent) and agent.gate:
            agent.gate.forget(peer_agent)

    def read(self, read: Read) -> Future[str]:
        """The result is why the READ failed, or empty."""
        ended: Future[str] = Future()
        with self._lock:
            if self._agent is None:
                ended.set_result("the NIXL agent is not running")
                return ended
            call = next(self._ids)
            self._reads[call] = time.monotonic(), ended
            try:
                self._agent.channel.sendall(frame(call, read))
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
                self._note_trouble(f"NIXL waits for a token, {_ALONE}. {error}")
                time.sleep(_TICK_SECONDS)
                continue
            self._note_end(self._run_one_agent(token))
            time.sleep(min(_LONGEST_PAUSE_SECONDS, self._failures**2) if self.trouble else 0)

    def _note_end(self, why: Exception) -> None:
        if isinstance(why, _NoGate):
            self._failures += 1
            self._note_trouble(
                f"The gate that keeps strangers off NIXL's port cannot be set up ({why}), {_ALONE}. It needs Linux 5.9 "
                "or later, and a runtime that allows seccomp user notifications. Or let whoever reaches that port "
                "read and write the pool: set KVPOOL_OPEN_NIXL=true on every sidecar."
            )
        elif self._up_since is None:
            self._failures += 1
            self._note_trouble(
                f"NIXL does not start ({why}), {_ALONE}. Check its UCX_* variables; for RDMA, also the device and the "
                "limit on locked memory."
            )
        else:
            exited_early = isinstance(why, _AgentExited) and time.monotonic() - self._up_since < _SOUND_AFTER_SECONDS
            self._failures = self._failures + 1 if exited_early else 0
            if self._failures > _EARLY_EXITS_FORGIVEN:
                self._note_trouble(_KEEPS_EXITING)
            else:
                self._log.note(logging.WARNING, f"Starting a new NIXL agent, because {why}.")

    def _note_trouble(self, trouble: str) -> None:
        self.trouble = trouble
        self._log.note(logging.ERROR, trouble)

    def _note_up(self, agent: RunningAgent) -> None:
        self.trouble = None
        behind = "" if agent.gate else ", and open to whoever reaches its port"
        self._log.note(logging.INFO, f"NIXL is up, over {agent.started.transport}{behind}.")

    def _run_one_agent(self, token: str) -> Exception:
        self._up_since = None
        with ExitStack() as stack:
            try:
                agent = self._spawn(token, stack)
            except OSError as error:  # out of descriptors or processes
                return error
            try:
                self._listen(agent)
            except _AgentEnded as ended:
                why = ended
            # A reader that is killed at full speed can make its source abort. Stopping it first makes that rare.
            agent.process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            agent.process.kill()
            agent.process.wait()
            with self._lock:
                self._agent, reads, self._reads = None, self._reads, {}
        for _, reading in reads.values():
            reading.set_result(f"the NIXL agent was replaced, because {why}")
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
            arguments = [name, os.getpid(), self._file.fd, self._file.size, channel_fd]
            arguments.append(gate_fds[0] if gate else "open")
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvpool_sidecar.transport.agent", *map(str, arguments)],
                pass_fds=(self._file.fd, channel_fd, *gate_fds),
                stdin=subprocess.DEVNULL,
                env=agent_environment(self._settings.advertised.host),
            )
        return SpawnedAgent(name, token, process, channel, gate)

    def _listen(self, agent: SpawnedAgent) -> NoReturn:
        frames: FrameReader[FromAgent] = FrameReader(FromAgent)
        silent, starting_ticks = 0, _STARTING_TICKS + _STARTING_TICKS_PER_GIB * (self._file.size >> 30)
        next_check = 0.0
        while silent < (_SILENT_TICKS if self._agent else starting_ticks):
            try:
                if not (data := agent.channel.recv(1 << 16)):
                    raise _AgentExited("the last one exited" if self._agent else "its process exited")
                messages, silent = frames.feed(data), 0
            except TimeoutError:
                messages, silent = [], silent + 1
            except (OSError, ProtocolError) as error:
                raise _AgentExited(f"its channel broke: {error}") from error
            for call, message in messages:
                self._take_in(agent, call, message)
            if self._agent and time.monotonic() >= next_check:
                next_check = time.monotonic() + _TICK_SECONDS / 2
                self._check(self._agent)
        raise _AgentEnded("the last one froze" if self._agent else "its process froze")

    def _take_in(self, agent: SpawnedAgent, call: int, message: FromAgent) -> None:
        if isinstance(message, Started):
            self._agent, self._up_since = RunningAgent(**vars(agent), started=message), time.monotonic()
            if self.trouble != _KEEPS_EXITING:  # or else this one must last first
                self._note_up(self._agent)
        elif isinstance(message, NoGate):
            raise _NoGate(message.error)
        elif isinstance(message, Ended):
            if not call:
                raise _AgentEnded(message.error)
            self._reads.pop(call)[1].set_result(message.error)

    def _check(self, agent: RunningAgent) -> None:
        now = time.monotonic()
        if not self._token.is_still(agent.token):  # connections outlive their handshake
            raise _AgentEnded("the token has changed")
        if any(now - since > deadlines.STUCK_READ for since, _ in list(self._reads.values())):
            raise _AgentEnded("a READ from a stalled peer cannot be cancelled otherwise")
        if self.trouble and self._up_since and now - self._up_since >= _SOUND_AFTER_SECONDS:
            self._note_up(agent)
