"""The NIXL agent: a child process that maps the pool, lets peers READ it, and READs from peers.

It is apart from the daemon because a READ cannot be cancelled except by killing the reader, because UCX can abort
when a peer misbehaves, and because a connection to it exposes the process's whole memory. So it holds no secret, and
the daemon's gate makes its connections.

One instance of NIXL serves the peers. Over TCP, further ones read, each on a thread and connections of its own: a cloud
caps a single connection well below its link.
"""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

# The public nixl._api makes the progress thread spin, and `import nixl` loads torch if there is one.
from nixl_cu12 import _bindings as nixl

from kvpool.protocol.messages import FrameReader, frame
from kvpool.session.mapping import Mapping
from kvpool_common.process import die_with_parent
from kvpool_sidecar.storage.writer_lock import open_as_writer
from kvpool_sidecar.transport.agent_messages import Ended, FromAgent, Heartbeat, NoGate, Read, Started
from kvpool_sidecar.transport.gate.seccomp import hand_over_socket_calls
from kvpool_sidecar.transport.rdma import uses_rdma
from kvpool_sidecar.transport.reader import Order, Reader
from kvpool_sidecar.transport.shares import after_all, share_out

_BEAT_SECONDS = 1.0
_PROGRESS_SLEEP_MICROSECONDS = 100_000


class Agent:
    def __init__(self, name: str, mapping: Mapping, daemon: socket.socket, *, readers: int) -> None:
        self._daemon, self._telling = daemon, threading.Lock()
        self._server = _new_instance(name, mapping, progress_thread=True)
        base, network = mapping.memory.ctypes.data, "rdma" if uses_rdma(os.environ) else "tcp"
        # Over RDMA, each further instance would pin the pool again. Over TCP a reader's own polls move the bytes, and
        # would spin on the lock of a progress thread.
        numbers = range(readers if network == "tcp" else 0)
        instances = [_new_instance(f"{name}-{number}", mapping, progress_thread=False) for number in numbers]
        self._readers = [Reader(instance, base) for instance in instances or [self._server]]
        self._tell(0, Started(self._server.getLocalMD(), base, network))

    def run(self) -> None:
        for reader in self._readers:
            threading.Thread(target=_run_then_exit, args=(reader.run,), daemon=True).start()
        frames: FrameReader[Read] = FrameReader(Read)
        next_beat = 0.0
        while True:
            if select.select([self._daemon], [], [], _BEAT_SECONDS)[0]:
                if not (data := self._daemon.recv(1 << 16)):
                    return
                for call, read in frames.feed(data):
                    self._start(call, read)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + _BEAT_SECONDS
                self._tell(0, Heartbeat())

    def _start(self, call: int, read: Read) -> None:
        shares = share_out(np.frombuffer(read.spans, np.uint64).reshape(3, -1), len(self._readers))
        on_end = after_all(len(shares), lambda error: self._tell(call, Ended(error)))
        for reader, spans in zip(self._readers, shares, strict=False):
            reader.orders.put(Order(read.agent, read.metadata, spans, on_end))

    def _tell(self, call: int, message: FromAgent) -> None:
        with self._telling:
            self._daemon.sendall(frame(call, message))


def _new_instance(name: str, mapping: Mapping, *, progress_thread: bool) -> Any:
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = progress_thread, _PROGRESS_SLEEP_MICROSECONDS
    instance = nixl.nixlAgent(name, config)
    backend = instance.createBackend("UCX", {})
    pool = nixl.nixlRegDList(nixl.DRAM_SEG, [(mapping.memory.ctypes.data, len(mapping.memory), 0, "")])
    instance.registerMem(pool, [backend])
    return instance


def main(name: str, parent: str, pool_fd: str, size: str, readers: str, daemon_fd: str, gate_fd: str) -> None:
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
        agent = Agent(name, mapping, daemon, readers=int(readers))
    except Exception as error:
        daemon.sendall(frame(0, Ended(f"{type(error).__name__}: {error}")))
    else:
        threading.Thread(target=mapping.prefault, args=(threading.Event(),), daemon=True).start()
        agent.run()


def _run_then_exit(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except Exception as error:
        print(f"The NIXL agent stops: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(1)  # UCX's own shutdown would wait for its peers


if __name__ == "__main__":
    _run_then_exit(lambda: main(*sys.argv[1:]))
