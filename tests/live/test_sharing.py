"""Three live sidecars and a metaserver, with a token: fetches by NIXL, the policies, and the admin API."""

from contextlib import ExitStack

import grpc
import numpy as np
import pytest

import kvpool
from harness.support import bytes_of, eventually, hashes_of, metric
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet
from kvpool_common.api.proto import directory_pb2, directory_pb2_grpc, peer_pb2, peer_pb2_grpc
from kvpool_common.serving.rpc import open_channel

BLOCK = 16384
SLOTS = 64
BEARER = {"Authorization": "Bearer s3cret"}


class Node:
    def __init__(self, sidecar, pool):
        self.sidecar, self.pool = sidecar, pool

    def save(self, hashes):
        stored = self.pool.save(hashes, bytes_of(hashes, BLOCK))
        self.flush()
        return stored

    def load(self, hashes):
        out = np.zeros(len(hashes) * BLOCK, np.uint8)
        count = self.pool.load(hashes, out)
        assert np.array_equal(out[: count * BLOCK], bytes_of(hashes[:count], BLOCK))
        self.flush()
        return count

    def flush(self):
        eventually(self.pool._session.sync_directory)

    def reset(self):
        assert self.sidecar.request("POST", "/v1/reset", BEARER)[0] == 200
        self.flush()

    def classes(self):
        classes = self.sidecar.get("/v1/classes")["classes"]
        return classes["retained"]["blocks"], classes["reclaimable"]["blocks"]

    def stats_since(self, before):
        counts = {name: now for name, now in self.sidecar.get("/v1/stats").items() if isinstance(now, int)}
        return {name: now - before[name] for name, now in counts.items() if now != before[name]}


@pytest.fixture(scope="module")
def running():
    with Fleet() as fleet, ExitStack() as pools:
        # One token, as different editors save it.
        files = {"plain": b"s3cret", "line": b"s3cret\n", "windows": b"\xef\xbb\xbfs3cret\r\n"}
        for name, content in files.items():
            (fleet.folder / name).write_bytes(content)
        metaserver = fleet.metaserver("--token-file", str(fleet.folder / "plain"))
        for name, role in zip(files, ["prefill", "decode", "mixed"], strict=True):
            fleet.sidecar("--token-file", str(fleet.folder / name), "--role", role, size=size_for(SLOTS, BLOCK))
        fleet.wait_ready()
        connect = lambda sidecar: kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=BLOCK)  # noqa: E731
        yield metaserver, [Node(sidecar, pools.enter_context(connect(sidecar))) for sidecar in fleet.sidecars]


@pytest.fixture
def metaserver(running):
    return running[0]


@pytest.fixture
def nodes(running):
    for node in running[1]:
        node.reset()
    return running[1]


@pytest.fixture
def restart_metaserver(metaserver, nodes):
    flags = metaserver.flags

    def restart(*more):
        metaserver.stop()
        metaserver.flags = [*flags, *more]
        metaserver.start()
        eventually(lambda: len(metaserver.get("/v1/members")) == len(nodes), seconds=90)
        for node in nodes + nodes:  # the second round collects the hints that the first gave rise to
            node.flush()

    yield restart
    restart()


def test_a_block_saved_on_one_node_is_a_hit_on_another(nodes, metaserver):
    (first, second, _), hashes = nodes, hashes_of("a", 12)
    before = second.sidecar.get("/v1/stats")
    first.save(hashes[:10])

    assert second.load(hashes) == 10
    assert second.load(hashes[:4]) == 4

    assert (first.classes(), second.classes()) == ((10, 0), (0, 10))
    expected = {"peerHits": 10, "localHits": 4, "misses": 2, "fetchedBytes": 10 * BLOCK, "lookups": 2}
    assert second.stats_since(before) == expected
    assert metaserver.get("/v1/redundancy") == {
        "policy": "two-class",
        "blocks": 10,
        "ownerRecords": 20,
        "average": 2,
        "byOwners": {"1": 0, "2": 10, "3": 0, "4+": 0},
    }
    assert metric(metaserver, 'kvpool_directory_blocks{owners="2"}') == 10
    assert metric(second.sidecar, 'kvpool_blocks{class="reclaimable"}') == 10
    assert metric(second.sidecar, 'kvpool_hits_total{source="peer"}') == before["peerHits"] + 10


def test_one_load_joins_local_blocks_and_those_of_several_peers_up_to_the_first_gap(nodes):
    (first, second, third), hashes = nodes, hashes_of("a", 20)
    first.save(hashes[:5]), second.save(hashes[5:9] + hashes[10:15]), first.save(hashes[16:])
    third.save([hashes[2], hashes[9]])

    assert third.load(hashes) == 15
    assert third.classes() == (2, 13)


def test_a_fetch_into_a_full_pool_evicts_spares_but_not_its_own_chain(nodes):
    (first, second, _), chain, spare = nodes, hashes_of("chain", 40), hashes_of("spare", 24)
    evicted = metric(second.sidecar, 'kvpool_evictions_total{class="reclaimable"}')
    first.save(chain), first.save(spare)
    second.load(chain[:20]), second.load(spare), second.save(hashes_of("own", 20))

    assert second.load(chain) == 40

    assert second.classes() == (20, 44)
    assert metric(second.sidecar, 'kvpool_evictions_total{class="reclaimable"}') == evicted + 20


def test_evicted_and_reset_blocks_leave_the_directory(nodes, metaserver):
    (first, second, _), old = nodes, hashes_of("old", 10)
    first.save(old), first.save(hashes_of("new", SLOTS))

    assert second.load(old) == 0
    assert metaserver.get("/v1/redundancy")["blocks"] == SLOTS

    first.reset()
    assert metaserver.get("/v1/redundancy")["blocks"] == 0
    assert first.sidecar.get("/v1/classes")["freeBlocks"] == SLOTS


def test_another_fingerprint_fetches_nothing(nodes):
    (first, second, _), hashes = nodes, hashes_of("a", 3)
    first.save(hashes)

    with kvpool.connect(second.sidecar.socket, fingerprint="other", block_bytes=BLOCK) as other:
        assert other.load(hashes, bytearray(3 * BLOCK)) == 0
    kvpool.connect(second.sidecar.socket, fingerprint="model", block_bytes=BLOCK).close()


def test_the_third_saver_demotes_its_own_copy(nodes):
    sample = 'kvpool_demotions_total{cause="owner_count"}'
    before = metric(nodes[2].sidecar, sample)

    for node in nodes:
        node.save(hashes_of("a", 5))

    assert [node.classes() for node in nodes] == [(5, 0), (5, 0), (0, 5)]
    assert metric(nodes[2].sidecar, sample) == before + 5


def test_a_new_policy_takes_effect_on_running_sidecars_and_loses_no_block(nodes, restart_metaserver):
    (first, second, third), hashes = nodes, hashes_of("a", 5)
    restart_metaserver("--owner-threshold", "2")
    first.save(hashes), second.save(hashes), third.load(hashes)
    assert [node.classes() for node in nodes] == [(5, 0), (0, 5), (0, 5)]

    restart_metaserver("--policy", "lru")
    assert [node.classes() for node in nodes] == [(5, 0)] * 3
    assert first.sidecar.get("/v1/classes")["policy"] == "lru"

    restart_metaserver("--policy", "keeper")
    assert sorted(node.classes() for node in nodes) == [(0, 5), (0, 5), (5, 0)]
    third.save(hashes), first.flush(), second.flush()
    assert [node.classes() for node in nodes] == [(0, 5), (0, 5), (5, 0)]
    promoted = metric(first.sidecar, "kvpool_promotions_total")
    third.reset(), first.flush(), second.flush()
    assert sorted([first.classes(), second.classes()]) == [(0, 5), (5, 0)]
    assert metric(first.sidecar, "kvpool_promotions_total") == promoted + first.classes()[0]
    eventually(lambda: first.pool._session.pool_info.decode_share == pytest.approx(1 / 3))


def test_members_are_listed_with_their_roles_and_classes(nodes, metaserver):
    nodes[0].save(hashes_of("a", 5))
    own = nodes[0].sidecar.get("/v1/classes")

    eventually(lambda: metaserver.get("/v1/members")[0]["classes"] == own["classes"])

    assert [(m["name"], m["role"], m["transport"]) for m in metaserver.get("/v1/members")] == [
        ("sidecar-0", "prefill", "tcp"),
        ("sidecar-1", "decode", "tcp"),
        ("sidecar-2", "mixed", "tcp"),
    ]
    assert metaserver.get("/v1/members")[0]["fingerprint"] == "model"
    assert own["classes"]["retained"]["bytes"] == 5 * BLOCK
    assert (own["blockBytes"], own["capacityBlocks"], own["freeBlocks"]) == (BLOCK, SLOTS, SLOTS - 5)
    assert (nodes[0].sidecar.pool_dir / "pool").stat().st_size == size_for(SLOTS, BLOCK)


def test_both_daemons_serve_the_common_routes_without_a_token(nodes, metaserver):
    for daemon, own_route in [(metaserver, "/v1/members"), (nodes[0].sidecar, "/v1/classes")]:
        assert daemon.request("GET", "/healthz") == daemon.request("GET", "/readyz") == (200, "ok\n")
        assert "<html" in daemon.request("GET", "/")[1]
        assert own_route in daemon.get("/openapi.json")["paths"]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic s3cret"}])
def test_calls_without_the_token_are_refused(nodes, metaserver, headers):
    nodes[0].save(hashes_of("a", 5))
    metadata = [(name.lower(), value) for name, value in headers.items()]

    assert nodes[0].sidecar.request("POST", "/v1/reset", headers)[0] == 401
    with open_channel(nodes[0].sidecar.listen) as to_peer, open_channel(metaserver.listen) as to_metaserver:
        peer, directory = peer_pb2_grpc.PeerStub(to_peer), directory_pb2_grpc.DirectoryStub(to_metaserver)
        for call in (
            lambda: peer.Lease(peer_pb2.LeaseRequest(), metadata=metadata),
            lambda: peer.Release(peer_pb2.ReleaseRequest(), metadata=metadata),
            lambda: next(directory.Join(iter([directory_pb2.Request()]), metadata=metadata)),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                call()
            assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED

    assert nodes[0].classes() == (5, 0)
