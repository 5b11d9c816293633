"""The processes under test: a metaserver, sidecars and their clients, on hosts of their own if there is a network."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from harness.network import Network
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet
from kvpool_sidecar.disk.format import disk_size_for
from tests.chaos.board import BLOCK_BYTES, open_board
from tests.chaos.load import CLIENTS_PER_SIDECAR
from tests.chaos.volumes import Folder

NIXL_PORTS = "7472-7479"
SLOTS = 192  # few, so that a slot is reused within seconds
DISK_ROWS = 1024
WRITE_RATE = 1 << 30

_COMPLAINTS = {"wrong": "loads had wrong bytes", "late": "calls were past their deadline", "raised": "calls raised"}


class Node:
    """A daemon and its host."""

    def __init__(self, daemon, network):
        self.daemon, self.host = daemon, network and network.add_host()
        if self.host:
            daemon.listen, daemon.admin = f"{self.host.ip}:7471", f"{self.host.ip}:7470"

    def start(self):
        if self.host is None:
            return self.daemon.start()
        with self.host.entered(), mock.patch.dict(os.environ, UCX_TCP_PORT_RANGE=NIXL_PORTS):
            return self.daemon.start()

    def kill(self):
        """A child that froze as it started must run on, to ask to die with its parent."""
        for child in psutil.Process(self.daemon.pid).children(recursive=True) if self.daemon.running else ():
            with suppress(psutil.NoSuchProcess):
                child.resume()
        self.daemon.kill()


class SidecarNode(Node):
    def __init__(self, daemon, network):
        super().__init__(daemon, network)
        self.leave_file = daemon.pool_dir.with_name("leaving")
        daemon.flags += ["--leave-file", str(self.leave_file)]
        self._flags = daemon.flags

    def use_disk(self, folder, *, size, rate):
        """From its next start on."""
        disk = ["--disk-dir", str(folder), "--disk-size", str(size), "--disk-write-rate", str(rate)]
        self.daemon.flags = [*self._flags, *disk]


class Client:
    def __init__(self, number, socket_path, folder, seed):
        self.number, self._log = number, folder / "clients.log"
        self._arguments = [socket_path, folder / "board", str(number), str(seed), str(os.getpid())]
        self.process = None

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.chaos.load", *self._arguments],
                stdout=log,
                stderr=log,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Rig:
    """The sidecars share one volume, so that one may adopt what another has left."""

    def __init__(self, fleet, network, volume, *, sidecars, policy, seed, flags):
        self.folder, self.token_file, self.policy = fleet.folder, fleet.folder / "token", policy
        self.token_file.write_text(secrets.token_hex())
        token = ("--token-file", str(self.token_file))
        self.metaserver = Node(fleet.metaserver("--policy", policy, *token, start=False), network)
        size = size_for(SLOTS, BLOCK_BYTES)
        self.sidecars = [
            SidecarNode(fleet.sidecar("--keep-trying", *token, *flags, size=size, start=False), network)
            for _ in range(sidecars)
        ]
        self.volume = volume
        for node in self.sidecars:
            node.use_disk(volume.path, size=disk_size_for(DISK_ROWS, BLOCK_BYTES), rate=WRITE_RATE)
        self.nodes = [self.metaserver, *self.sidecars]
        self.board = open_board(self.folder / "board", sidecars * CLIENTS_PER_SIDECAR)
        self.clients = [
            Client(number, self.sidecars[number // CLIENTS_PER_SIDECAR].daemon.socket, self.folder, seed)
            for number in range(len(self.board))
        ]

    def total(self, counter):
        return int(self.board[counter].sum())

    def rest(self):
        """Ask the load to rest. Return the number that each of its threads shows once it does."""
        self.board["rest"] = number = self.board["resting"].max() + 1
        return number

    def note(self, fault):
        with (self.folder / "faults.log").open("a") as log:
            print(time.strftime("%T"), fault, file=log)

    def check_the_load(self):
        for counter, complaint in _COMPLAINTS.items():
            assert not self.total(counter), f"{self.total(counter)} {complaint}"

    def describe_the_load(self):
        return (
            f"{self.total('calls')} calls loaded {self.total('loaded')} blocks, {self.total('loaded_foreign')} of them "
            f"saved on another node.\nLoads with wrong bytes: {self.total('wrong')}. Calls past their deadline: "
            f"{self.total('late')}; the longest wait was {self.board['longest_ms'].max() / 1000:.1f} s."
        )

    def close(self):
        for part in (*self.clients, *self.nodes):
            part.kill()


@contextmanager
def running_rig(what, *, sidecars, policy, seed, flags=(), on_loopback=False):
    """Its processes are not started yet. If the run fails, their logs are kept."""
    try:
        network = None if on_loopback else Network()
    except PermissionError:
        network = None
    where = "in network namespaces" if network else "on loopback" + ("" if on_loopback else " (cuts need root)")
    print(f"Seed {seed}: {what} on {sidecars} sidecars under {policy}, {where}", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="kvpool-chaos-disk-") as disk,
        Fleet() as fleet,
        closing(
            Rig(fleet, network, Folder(Path(disk)), sidecars=sidecars, policy=policy, seed=seed, flags=flags)
        ) as rig,
    ):
        try:
            yield rig
        except BaseException:
            print(f"The logs are in {_keep_logs(fleet.folder)}")
            raise


def _keep_logs(folder):
    kept = tempfile.mkdtemp(prefix="kvpool-chaos-")
    for log in folder.rglob("*log"):
        shutil.copy(log, os.path.join(kept, "-".join(log.relative_to(folder).parts)))
    return kept
