"""Sidecars on hosts of their own, behind a router as pods are, over IPv4 and over IPv6."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from harness.support import eventually
from kvpool_cli.local.fleet import Fleet
from kvpool_common.address import Address
from tests import stranger
from tests.chaos.network import Network
from tests.live.faults.parts import BLOCK, SIZE, Engine, agent_of, keys_of
from tests.live.peer_calls import lease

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
        self._start(self.fleet.metaserver(*self._token, start=False))

    def add(self):
        host = self._network.add_host()
        host.limit("10gbit")
        host.drop("cut", f"meta nfproto ipv{4 if self._version == 6 else 6} meta l4proto tcp")
        if self._version == 6:
            host.ip = f"fd77::{host.ip.rpartition('.')[2]}"
            with host.entered():
                ip(f"addr add {host.ip}/128 dev eth0 nodad\nroute add ::/0 via fe80::1 dev eth0\n")
        return host

    def sidecar(self, *flags, ports=PORTS):
        sidecar = self.fleet.sidecar(*self._token, *flags, size=SIZE, start=False)
        sidecar.host = self._start(sidecar, ports)
        return sidecar

    def attach(self, sidecar):
        engine = self._stack.enter_context(closing(Engine(sidecar.socket)))
        eventually(lambda: engine.attachment.connection, 60)
        return engine

    def _start(self, daemon, ports=PORTS):
        host = self.add()
        daemon.listen, daemon.admin = (str(Address(host.ip, port)) for port in (7471, 7470))
        with host.entered(), mock.patch.dict(os.environ, UCX_TCP_PORT_RANGE=ports):
            daemon.start()
        return host


def in_a_network_of_its_own(test, version):
    """A namespace belongs to a thread, so the other tests keep theirs."""

    def run():
        with ExitStack() as stack:
            test(Hosts(stack, version))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


def stolen(sidecar, keys, *, by):
    """Return the start of the first block, as a stranger on that host reads it."""
    offer = lease(sidecar, keys, token="s3cret")
    address = offer.slot_zero + int.from_bytes(offer.slots[:8], "little") * BLOCK
    family = "inet6" if ":" in by.ip else "inet"
    arguments = [offer.agent_metadata.hex(), str(address), "UCX_NET_DEVICES=eth0", f"UCX_TCP_AF_PRIO={family}"]
    with by.entered():
        return bytes.fromhex(subprocess.check_output([sys.executable, stranger.__file__, *arguments], text=True))


@pytest.mark.parametrize("version", [4, 6])
def test_members_share_both_ways_and_strangers_get_nothing(version):
    def test(hosts):
        sidecars, opened, outside = [hosts.sidecar() for _ in range(2)], hosts.sidecar("--open-nixl"), hosts.add()
        hosts.fleet.wait_ready()
        first, second = map(hosts.attach, sidecars)
        for source, reader in ((first, second), (second, first)):
            keys = keys_of(source.name, 4)
            eventually(lambda s=source, r=reader, keys=keys: s.save(keys) == r.load(keys) == 4)

        hosts.attach(opened).save(keys)
        assert stolen(opened, keys, by=outside) == keys[0].tobytes()
        for place in (outside, sidecars[0].host, sidecars[1].host):
            assert stolen(sidecars[0], keys, by=place) == bytes(16)

    in_a_network_of_its_own(test, version)


def test_a_peer_whose_nixl_port_is_filtered_is_named_and_works_again_when_it_opens():
    def test(hosts):
        source, reader = (hosts.sidecar() for _ in range(2))
        hosts.fleet.wait_ready()
        keys, engine = keys_of("a", 4), hosts.attach(reader)
        hosts.attach(source).save(keys)
        source.host.drop("cut_nixl", "tcp dport 7472-7479")

        eventually(lambda: engine.load(keys) == 0 and "does not answer" in reader.log())
        assert f"its NIXL port {source.host.ip}:747" in reader.log()
        assert reader.get("/v1/status")["unreachablePeers"] == [source.get("/v1/status")["name"]]

        source.host.drop("cut_nixl")
        eventually(lambda: engine.load(keys) == 4)

    in_a_network_of_its_own(test, 4)


def test_sharing_resumes_when_either_agent_comes_back_on_the_same_port():
    """The old one's connections linger there, and UCX's count of connections now differs between the two ends."""

    def test(hosts):
        source, reader = (hosts.sidecar(ports="7472-7472") for _ in range(2))
        hosts.fleet.wait_ready()
        saving, loading = map(hosts.attach, (source, reader))
        for number, restarted in enumerate((None, source, reader)):
            if restarted:
                agent = agent_of(restarted)
                agent.kill()
                eventually(lambda agent=agent: not agent.is_running())
            keys = keys_of(str(number), 4)
            eventually(lambda keys=keys: saving.save(keys) == loading.load(keys) == 4)

        assert "NIXL does not start" not in source.log() + reader.log()
        assert "stalled peer" not in reader.log()

    in_a_network_of_its_own(test, 4)
