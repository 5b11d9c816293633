"""An engine that a test drives step by step, and ways to harm a process."""

import signal
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress

import numpy as np
import psutil

from harness.support import eventually, hashes_of
from kvpool.protocol import messages
from kvpool.protocol.keys import KeyMaker
from kvpool.protocol.layout import size_for
from kvpool.session.session import Session
from kvpool_sidecar.storage.writer_lock import is_living, mark_of

BLOCK = 4096
SLOTS = 16
SIZE = size_for(SLOTS, BLOCK)
FINGERPRINT = "model"


def keys_of(name, count, block_bytes=BLOCK):
    return KeyMaker(FINGERPRINT, block_bytes).derive_each(hashes_of(name, count))


def content(keys, block_bytes=BLOCK):
    return np.tile(keys.view(np.uint8), block_bytes // 16)


class Engine(Session):
    def __init__(self, socket_path, *, name=None, block_bytes=BLOCK):
        self.name, self.block_bytes = name or uuid.uuid4().hex, block_bytes
        super().__init__(
            socket_path, engine=self.name, identity=messages.Identity(FINGERPRINT, block_bytes), deadline=30
        )

    def begin(self, keys):
        """Write the blocks, and leave the lease open."""
        grant = eventually(lambda: self.reserve(keys))
        self.attachment.mapping.blocks(grant)[grant.slots] = content(keys, self.block_bytes)[grant.new]
        return grant

    def save(self, keys):
        return self.commit(self.begin(keys))

    def load(self, keys):
        if (grant := self.fetch(keys).result()) is None:
            return 0
        loaded = self.attachment.mapping.blocks(grant)[grant.slots]
        self.release(grant, hit=True)
        assert np.array_equal(loaded, content(keys[: grant.count], self.block_bytes)), "wrong bytes"
        return grant.count

    def has(self, keys):
        eventually(lambda: self.attachment.connection)
        self.barrier()
        return self.lookup(keys).tolist()

    def churn(self):
        """Overwrite every slot that can be had, and return how many that is."""
        return self.save(keys_of(uuid.uuid4(), SLOTS))

    def hello(self):
        """The handshake of this engine, had it no write open."""
        return messages.Attach(messages.PROTOCOL, self._writer, self._identity, [])

    def wait_for_new_link(self, old):
        eventually(lambda: self.attachment.connection not in (None, old), 60)


@contextmanager
def half_done_writer(sidecar, name="writer"):
    """A process that has committed the 3 blocks named "whole", and is writing the 2 named "half"."""
    command = [sys.executable, "-m", __name__, sidecar.socket, name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"writing\n"
            yield process
        finally:
            process.kill()


@contextmanager
def frozen(*pids):
    processes = [psutil.Process(pid) for pid in pids]
    try:
        for process in processes:
            process.suspend()
            eventually(lambda process=process: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        for process in reversed(processes):
            with suppress(psutil.NoSuchProcess):
                process.resume()


def restart_daemon(sidecar, *engines):
    """kill -9 the daemon, and wait for its successor and for these engines to attach to it."""
    daemon, links = psutil.Process(sidecar.daemon_pid()), [engine.attachment.connection for engine in engines]
    daemon.send_signal(signal.SIGKILL)
    eventually(lambda: not daemon.is_running() and sidecar.is_ready(), 90)
    for engine, link in zip(engines, links, strict=True):
        engine.wait_for_new_link(link)


def agent_of(sidecar):
    eventually(lambda: sidecar.get("/v1/status")["transport"] != "none", 90)
    return psutil.Process(sidecar.daemon_pid()).children()[0]


def counts_as_writer(sidecar, writer):
    with (sidecar.pool_dir / "pool").open("rb") as file:
        return is_living(file.fileno(), mark_of(writer))


def leased(sidecar):
    return sidecar.get("/v1/stats")["leased"]


def classes(sidecar):
    found = sidecar.get("/v1/classes")["classes"]
    return found["retained"]["blocks"], found["reclaimable"]["blocks"]


def after_upkeep(sidecar):
    """Return once the daemon has looked for dead writers, as it does in each engine's handshake."""
    passer_by = Engine(sidecar.socket)
    eventually(lambda: passer_by.attachment.connection)
    passer_by.close()


@contextmanager
def raw_connection(sidecar):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(sidecar.socket)
        yield connection


def replies(connection):
    """Yield each reply until the sidecar closes the connection."""
    frames = messages.FrameReader(messages.Reply)
    with suppress(ConnectionResetError):
        while data := connection.recv(1 << 16):
            yield from (reply for _, reply in frames.feed(data))


if __name__ == "__main__":
    writer = Engine(sys.argv[1], name=sys.argv[2])
    writer.save(keys_of("whole", 3))
    writer.begin(keys_of("half", 2))
    print("writing", flush=True)
    sys.stdin.read()
