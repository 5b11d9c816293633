"""Real NIXL agents, with and without the gate. The one without it is the stranger: it speaks UCX, and no more."""

import errno
import platform
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.support import eventually, metric
from kvpool_cli.local.fleet import Fleet
from kvpool_sidecar.transport.gate import seccomp
from tests.live.faults.parts import SIZE, agent_of, classes, keys_of
from tests.live.peer_calls import lease, relayed


@pytest.fixture(scope="module")
def running():
    with Fleet() as fleet:
        metaserver = fleet.metaserver("--policy", "keeper")
        gated = [fleet.sidecar(size=SIZE) for _ in range(2)]
        opened = [fleet.sidecar("--open-nixl", size=SIZE) for _ in range(2)]
        fleet.wait_ready()
        yield fleet, metaserver, gated, opened


def saved(engine, name):
    keys = keys_of(name, 2)
    assert engine.save(keys) == 2
    eventually(engine.sync_directory)
    return keys


def loads_by_relay(metaserver, reader, engine, source, offer, *, group):
    """The reader is handed a lease that holds, so only the gate can keep the bytes from it."""
    keys, failed = keys_of(offer.lease, 2), failed_fetches(reader)
    with relayed(metaserver, source, offer, keys, group=group) as relay:
        eventually(lambda: relay.heartbeat() and (engine.fetch(keys).result() or failed_fetches(reader) > failed))
    return all(engine.has(keys))


def failed_fetches(sidecar):
    return metric(sidecar, "kvpool_failed_fetches_total")


def connections_of(agent):
    return {(each.laddr, each.raddr) for each in agent.net_connections("tcp")}


def test_a_stranger_with_the_agents_metadata_reads_an_open_pool_but_not_a_gated_one(running, attach):
    _, metaserver, (gated, _), (opened, stranger) = running
    reader, agent = attach(stranger), agent_of(gated)
    offers = [lease(source, saved(attach(source), source.socket)) for source in (gated, opened)]
    before = connections_of(agent)

    assert loads_by_relay(metaserver, stranger, reader, opened, offers[1], group="open")
    assert not loads_by_relay(metaserver, stranger, reader, gated, offers[0], group="open")

    assert connections_of(agent) == before
    assert psutil.CONN_LISTEN not in [each.status for each in agent.net_connections("tcp")]


def test_metadata_cannot_send_a_gated_agent_to_a_stranger(running, attach):
    _, metaserver, (gated, member), (stranger, _) = running
    offer = lease(stranger, saved(attach(stranger), "bait"))
    before = connections_of(agent_of(stranger))
    genuine = lease(member, saved(attach(member), "real")[:0])
    offer.agent = genuine.agent  # so that the knock is answered
    offer.agent_ports.extend(genuine.agent_ports)

    assert not loads_by_relay(metaserver, gated, attach(gated), stranger, offer, group="gated")
    assert connections_of(agent_of(stranger)) == before


def test_gated_and_open_sidecars_share_among_themselves_and_take_no_notice_of_each_other(running, attach):
    _, _, gated, opened = running
    sidecars = [*gated, *opened]
    for sidecar in sidecars:
        sidecar.post("/v1/reset")
    engines = [attach(sidecar) for sidecar in sidecars]
    failed = list(map(failed_fetches, sidecars))

    keys = saved(engines[0], "both")
    assert engines[2].load(keys) == 0
    saved(engines[2], "both")

    assert engines[1].load(keys) == engines[3].load(keys) == 2
    eventually(engines[0].sync_directory)
    assert classes(sidecars[0]) == classes(sidecars[2]) == (2, 0)  # each group has a keeper of its own
    assert list(map(failed_fetches, sidecars)) == failed


def start_without_seccomp(sidecar):
    """As under a runtime that forbids it. A filter binds only the thread that installs it, and what that starts."""
    number = seccomp.ARCHITECTURES[platform.machine()].numbers["seccomp"]
    deny = (0x06, 0, 0, seccomp.SECCOMP_RET_ERRNO | errno.EPERM)
    seccomp.install_filter([(0x20, 0, 0, 0), (0x15, 0, 1, number), deny, (0x06, 0, 0, seccomp.SECCOMP_RET_ALLOW)], 0)
    sidecar.start()


def test_without_a_gate_the_pod_keeps_to_its_own_pool_and_says_why_until_it_is_opened(running, attach):
    fleet, _, (gated, _), (opened, _) = running
    sidecar = fleet.sidecar(size=SIZE, start=False)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(start_without_seccomp, sidecar).result()
        notice = eventually(lambda: sidecar.get("/v1/status")["notices"].get("transport"), 90)
        engine, peer = attach(sidecar), attach(gated)
        keys = saved(engine, "alone")

        assert "seccomp: Operation not permitted" in notice
        assert "KVPOOL_OPEN_NIXL=true" in notice
        assert sidecar.is_ready()
        assert engine.load(keys) == 2
        eventually(lambda: not peer.locate(keys).result().found.any())
        family = psutil.Process(sidecar.pid).children(recursive=True)
        ports = {each.laddr.port for each in family[0].net_connections("tcp") if each.status == psutil.CONN_LISTEN}
        assert ports == {int(address.rpartition(":")[2]) for address in (sidecar.listen, sidecar.admin)}

        sidecar.stop()
        assert sidecar.log().count("cannot be set up") == 1
        sidecar.flags.append("--open-nixl")
        thread.submit(sidecar.start).result()
    reader = attach(opened)
    eventually(lambda: reader.load(keys) == 2, 90)
    sidecar.stop()


def test_an_agent_that_keeps_exiting_is_started_ever_later_and_logged_once(fleet):
    fleet.metaserver()
    sidecar = fleet.sidecar(size=SIZE)
    fleet.wait_ready()

    def kill_agent():
        agent = agent_of(sidecar)
        agent.kill()
        eventually(lambda: not agent.is_running())
        return "keeps exiting" in sidecar.log()

    eventually(kill_agent, 120)

    assert "keeps exiting" in sidecar.get("/v1/status")["notices"]["transport"]
    assert psutil.Process(sidecar.daemon_pid()).children() == []
    assert sidecar.log().count("keeps exiting") == 1
