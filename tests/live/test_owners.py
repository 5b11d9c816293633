"""Loads of many pieces, and many loads at once, from two real owners."""

import os
import uuid

import numpy as np
import psutil
import pytest

import kvpool
from harness.support import eventually, hashes_of, metric
from kvpool.protocol.layout import size_for
from tests.live.faults.parts import FINGERPRINT, agent_of, content, frozen, keys_of, leased

BLOCK = 256 << 10
LENGTH = 160  # 40 MiB, so five pieces


@pytest.fixture(scope="module")
def sidecars(module_fleet):
    module_fleet.metaserver()
    sidecars = [module_fleet.sidecar(size=size_for(2 * LENGTH, BLOCK)) for _ in range(3)]
    module_fleet.wait_ready()
    return sidecars


@pytest.fixture
def engines(sidecars, attach):
    """The reader's, and then the owners'."""
    engines = [attach(sidecar, block_bytes=BLOCK) for sidecar in sidecars]
    for engine in engines:
        eventually(lambda engine=engine: engine.pool_info.sharing)
    return engines


def listed(owner, *chains):
    assert [owner.save(keys) for keys in chains] == [len(keys) for keys in chains]
    eventually(owner.sync_directory)


def connections(reader, owner):
    """A connection is made by the first READ that goes over it."""
    ports = {each.laddr for each in psutil.Process(owner.daemon_pid()).net_connections("tcp") if not each.raddr}
    return sum(each.raddr in ports for each in agent_of(reader).net_connections("tcp"))


def test_a_long_load_comes_from_both_owners_over_a_connection_for_each_core(sidecars, engines):
    keys, out = keys_of("long", LENGTH, BLOCK), np.zeros((LENGTH, BLOCK), np.uint8)
    listed(engines[1], keys), listed(engines[2], keys)

    with kvpool.connect(sidecars[0].socket, fingerprint=FINGERPRINT, block_bytes=BLOCK) as pool:
        eventually(lambda: pool.load(hashes_of("long", LENGTH), out) == LENGTH)

    assert np.array_equal(out, content(keys, BLOCK))
    assert [connections(sidecars[0], owner) for owner in sidecars[1:]] == [min(3, len(os.sched_getaffinity(0)))] * 2
    eventually(lambda: not any(map(leased, sidecars)))


def test_the_parts_of_a_fetch_are_the_head_of_its_grant(engines):
    reader, owner, _ = engines

    def blocks_in_parts():
        keys = keys_of(uuid.uuid4(), LENGTH, BLOCK)
        listed(owner, keys)
        fetching = reader.fetch(keys, in_parts=True)
        parts, grant = list(fetching.parts()), fetching.result()
        reader.release(grant, hit=False)
        assert (grant.count, grant.begins_with(parts)) == (LENGTH, True)
        return sum(part.count for part in parts)

    eventually(blocks_in_parts)  # none is yielded if this thread is so late that the grant has come


def test_a_frozen_owner_delays_only_its_own_loads_which_miss_and_leave_no_lease(sidecars, engines):
    reader, healthy, sick = engines
    stalled, well = [keys_of(f"stalled {number}", 1, BLOCK) for number in range(100)], keys_of("well", 4, BLOCK)
    listed(sick, *stalled), listed(healthy, well)
    failures = metric(sidecars[0], "kvpool_failed_fetches_total")

    with frozen(agent_of(sidecars[2]).pid):
        waiting = [reader.fetch(keys) for keys in stalled]
        assert reader.load(well) == 4
        assert not any(load.done() for load in waiting)
        assert [load.result() for load in waiting] == [None] * 100
        eventually(lambda: not leased(sidecars[2]), 5)  # far sooner than they would expire

    assert metric(sidecars[0], "kvpool_failed_fetches_total") > failures
    assert sidecars[0].get("/v1/status")["unreachablePeers"] == []
    eventually(lambda: not leased(sidecars[0]) and reader.load(stalled[0]))
