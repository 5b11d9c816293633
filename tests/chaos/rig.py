"""The processes under test: a metaserver, sidecars and their clients, on hosts of their own if there is a network."""

import os
import secrets
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import psutil

from kvpool.protocol.layout import size_for
from tests.chaos.board import BLOCK_BYTES, open_board
from tests.chaos.load import CLIENTS_PER_SIDECAR

NIXL_PORTS = "7472-7479"

_SLOTS = 192  # few, so that a slot is reused within seconds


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
    def __init__(self, fleet, network, *, sidecars, policy, seed):
        self.folder, self.token_file = fleet.folder, fleet.folder / "token"
        self.token_file.write_text(secrets.token_hex())
        token = ("--token-file", str(self.token_file))
        self.metaserver = Node(fleet.metaserver("--policy", policy, *token, start=False), network)
        size = size_for(_SLOTS, BLOCK_BYTES)
        self.sidecars = [
            Node(fleet.sidecar("--keep-trying", *token, size=size, start=False), network) for _ in range(sidecars)
        ]
        self.nodes = [self.metaserver, *self.sidecars]
        self.board = open_board(self.folder / "board", sidecars * CLIENTS_PER_SIDECAR)
        self.clients = [
            Client(number, self.sidecars[number // CLIENTS_PER_SIDECAR].daemon.socket, self.folder, seed)
            for number in range(len(self.board))
        ]

    def total(self, counter):
        return int(self.board[counter].sum())

    def close(self):
        for part in (*self.clients, *self.nodes):
            part.kill()
