"""Sidecars on hosts of their own, over IPv4 and over IPv6."""

import subprocess
import sys

import pytest

from harness.support import eventually
from tests import stranger
from tests.hosts.parts import in_a_network_of_its_own
from tests.live.faults.parts import BLOCK, agent_of, keys_of
from tests.live.peer_calls import lease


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
        assert reader.get("/v1/status")["unreachablePeers"] == []
        eventually(lambda: engine.load(keys) == 0 and reader.get("/v1/status")["unreachablePeers"])
        assert reader.get("/v1/status")["unreachablePeers"] == [source.get("/v1/status")["name"]]

        source.host.drop("cut_nixl")
        eventually(lambda: engine.load(keys) == 4)

    in_a_network_of_its_own(test, 4)


@pytest.mark.parametrize(
    "ports", ["7472-7472", "7472-7473", "7472-7474"], ids=["one port", "none to spare", "one that reads"]
)
def test_sharing_resumes_when_either_agent_comes_back_on_the_same_port(ports):
    """The old one's connections linger there, and UCX's count of connections now differs between the two ends."""

    def test(hosts):
        source, reader = (hosts.sidecar(ports=ports) for _ in range(2))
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


@pytest.mark.parametrize("flags", [[], ["--open-nixl"]], ids=["gated", "open"])
def test_an_agent_that_is_replaced_again_and_again_still_finds_a_port(flags):
    def test(hosts):
        sidecar = hosts.sidecar(*flags)
        with sidecar.host.entered(), open("/proc/sys/net/ipv4/tcp_max_tw_buckets", "w") as setting:
            setting.write("1000")
        for _ in range(2):
            agent = agent_of(sidecar)
            agent.kill()
            eventually(lambda agent=agent: not agent.is_running())

        eventually(lambda: sidecar.log().count("NIXL is up") == 3, 20)
        assert "NIXL does not start" not in sidecar.log()

    in_a_network_of_its_own(test, 4)
