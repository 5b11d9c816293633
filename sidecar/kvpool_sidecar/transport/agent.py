"""The NIXL agent: a child process that maps the pool, lets peers READ it, and READs from peers.

It is apart from the daemon because a READ cannot be cancelled except by killing the reader, because UCX can abort
when a peer misbehaves, and because a connection to it exposes the process's whole memory. So it holds no secret, and
the daemon's gate makes its connections.
"""

import glob
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

# The public nixl._api makes the progress thread spin, and `import nixl` loads torch if there is one.
from nixl_cu12 import _bindings as nixl

from kvpool.protocol.messages import FrameReader, frame
from kvpool.session.mapping import Mapping
from kvpool_common.process import die_with_parent
from kvpool_sidecar.storage.writer_lock import open_as_writer
from kvpool_sidecar.transport.agent_messages import Ended, FromAgent, Heartbeat, NoGate, Read, Started
from kvpool_sidecar.transport.gate.seccomp import hand_over_socket_calls

_BEAT_SECONDS = 1.0
_POLL_SECONDS = 0.0001
_STALLED_POLL_SECONDS = 0.005
_FORGET_PEER_SECONDS = 60.0
_PROGRESS_SLEEP_MICROSECONDS = 100_000


class _Transfer(NamedTuple):
    handle: int
    peer: str
    started: float


class Agent:
    def __init__(self, name: str, mapping: Mapping, daemon: socket.socket) -> None:
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_SLEEP_MICROSECONDS
        self._nixl = nixl.nixlAgent(name, config)
        backend = self._nixl.createBackend("UCX", {})
        self._base = mapping.memory.ctypes.data
        self._nixl.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(self._base, len(mapping.memory), 0, "")]), [backend])
        self._daemon = daemon
        self._transfers: dict[int, _Transfer] = {}
        self._peers_last_used: dict[str, float] = {}
        self._tell(0, Started(self._nixl.getLocalMD(), self._base, "rdma" if _uses_rdma() else "tcp"))

    def run(self) -> None:
        frames: FrameReader[Read] = FrameReader(Read)
        next_beat = 0.0
        while True:
            if select.select([self._daemon], [], [], self._pause())[0]:
                if not (data := self._daemon.recv(1 << 16)):
                    return
                for call, read in frames.feed(data):
                    self._start(call, read)
            for call, transfer in list(self._transfers.items()):
                self._step(call, self._nixl.getXferStatus, transfer.handle)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + _BEAT_SECONDS
                self._forget_idle_peers()
                self._tell(0, Heartbeat())

    def _pause(self) -> float:
        if not self._transfers:
            return _BEAT_SECONDS
        youngest = time.monotonic() - max(transfer.started for transfer in self._transfers.values())
        return min(_STALLED_POLL_SECONDS, max(_POLL_SECONDS, youngest / 50))

    def _start(self, call: int, read: Read) -> None:
        offsets, addresses, lengths = np.frombuffer(read.spans, np.uint64).reshape(3, -1)
        try:
            if read.agent not in self._peers_last_used:
                self._nixl.loadRemoteMD(read.metadata)
            self._peers_last_used[read.agent] = time.monotonic()
            here, there = _descriptors(offsets + self._base, lengths), _descriptors(addresses, lengths)
            handle = self._nixl.createXferReq(nixl.NIXL_READ, here, there, read.agent, b"", [])
        except Exception as error:  # NIXL's errors have no common base. Nothing has been sent yet.
            self._forget(read.agent)
            self._tell(call, Ended(f"{type(error).__name__}: {error}"))
            return
        self._transfers[call] = _Transfer(handle, read.agent, time.monotonic())
        self._step(call, self._nixl.postXferReq, handle, b"")

    def _step(self, call: int, advance: Any, *arguments: object) -> None:
        # Only a lost connection is known to end the writing. Any other error ends the process, which is proof.
        try:
            if advance(*arguments) == nixl.NIXL_IN_PROG:
                return
            error = None
        except (nixl.nixlRemoteDisconnectError, nixl.nixlNotFoundError) as lost:
            error = f"the connection was lost ({lost})"
        transfer = self._transfers.pop(call)
        self._nixl.releaseXferReq(transfer.handle)
        if error:
            self._forget(transfer.peer)
        self._tell(call, Ended(error))

    def _forget_idle_peers(self) -> None:
        for peer, used in list(self._peers_last_used.items()):
            if time.monotonic() - used > _FORGET_PEER_SECONDS:
                self._forget(peer)

    def _forget(self, peer: str) -> None:
        # A READ from a forgotten peer reports an error although its data may still land.
        if all(transfer.peer != peer for transfer in self._transfers.values()):
            self._peers_last_used.pop(peer, None)
            with suppress(nixl.nixlNotFoundError):
                self._nixl.invalidateRemoteMD(peer)

    def _tell(self, call: int, message: FromAgent) -> None:
        self._daemon.sendall(frame(call, message))


def _descriptors(addresses: np.ndarray[Any, Any], lengths: np.ndarray[Any, Any]) -> object:
    return nixl.nixlXferDList(nixl.DRAM_SEG, np.stack([addresses, lengths, np.zeros_like(lengths)], axis=1))


def _uses_rdma() -> bool:
    return any(os.path.realpath(fd).startswith("/dev/infiniband/") for fd in glob.glob("/proc/self/fd/*"))


def main(name: str, parent: str, pool_fd: str, size: str, daemon_fd: str, gate_fd: str) -> None:
    """`gate_fd` is the word "open" under --open-nixl."""
    die_with_parent(int(parent))
    for number in (signal.SIGINT, signal.SIGTERM):  # the daemon decides, once peers have finished reading
        signal.signal(number, signal.SIG_IGN)
    # This has the number that it had in the daemon, and `select` takes none past 1,023. A duplicate's is low.
    with socket.socket(fileno=int(daemon_fd)) as inherited:
        daemon = inherited.dup()
    mapping = Mapping(int(pool_fd), int(size))
    open_as_writer(int(pool_fd), name)  # held until the process ends
    if gate_fd != "open":
        try:
            with socket.socket(fileno=int(gate_fd)) as gate:
                hand_over_socket_calls(gate)
        except OSError as error:
            daemon.sendall(frame(0, NoGate(error.strerror or str(error))))
            return
    try:
        agent = Agent(name, mapping, daemon)
    except Exception as error:
        daemon.sendall(frame(0, Ended(f"{type(error).__name__}: {error}")))
    else:
        threading.Thread(target=mapping.prefault, args=(threading.Event(),), daemon=True).start()
        agent.run()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        print(f"The NIXL agent stops: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(1)  # UCX's own shutdown would wait for its peers
