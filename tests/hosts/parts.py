"""A pool whose daemons each have a host of their own, behind a router as pods are."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest import mock

from harness.network import Network
from harness.support import eventually
from kvpool_cli.local.fleet import Fleet
from kvpool_common.address import Address
from tests.live.faults.parts import BLOCK, SIZE, Engine

PORTS = "7472-7479"


def ip(script):
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)


class Hosts:
    """Every host has both families, so a pool that works in one did not fall back on the other: that is dropped."""

    def __init__(self, stack, version):
        self._network, self._version = Network(), version
        ip("addr add fe80::1/64 dev hub nodad\naddr add fd77::ffff/64 dev hub nodad\n")
        with open("/proc/sys/net/ipv6/conf/all/forwarding", "w") as setting:
            setting.write("1")
        self.fleet, self._stack = stack.enter_context(Fleet()), stack
        (self.fleet.folder / "token").write_text("s3cret")
        self._token = ("--token-file", str(self.fleet.folder / "token"))
        self.metaserver = self.fleet.metaserver(*self._token, start=False)
        self._start(self.metaserver)

    def add(self):
        host = self._network.add_host()
        host.limit("10gbit")
        host.drop("cut", f"meta nfproto ipv{4 if self._version == 6 else 6} meta l4proto tcp")
        if self._version == 6:
            host.ip = f"fd77::{host.ip.rpartition('.')[2]}"
            with host.entered():
                ip(f"addr add {host.ip}/128 dev eth0 nodad\nroute add ::/0 via fe80::1 dev eth0\n")
        return host

    def sidecar(self, *flags, ports=PORTS, size=SIZE):
        sidecar = self.fleet.sidecar(*self._token, *flags, size=size, start=False)
        self._start(sidecar, ports)
        return sidecar

    def attach(self, sidecar, block_bytes=BLOCK):
        engine = self._stack.enter_context(closing(Engine(sidecar.socket, block_bytes=block_bytes)))
        eventually(lambda: engine.attachment.connection, 60)
        return engine

    def start_again(self, daemon, ports=PORTS):
        with daemon.host.entered(), mock.patch.dict(os.environ, UCX_TCP_PORT_RANGE=ports):
            daemon.start()

    def _start(self, daemon, ports=PORTS):
        daemon.host = self.add()
        daemon.listen, daemon.admin = (str(Address(daemon.host.ip, port)) for port in (7471, 7470))
        self.start_again(daemon, ports)


def in_a_network_of_its_own(test, version):
    """A namespace belongs to a thread, so the other tests keep theirs."""

    def run():
        with ExitStack() as stack:
            test(Hosts(stack, version))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
