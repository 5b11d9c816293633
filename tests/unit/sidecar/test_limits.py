"""Past a limit the work is refused, nothing is lost, and there is room again once some has ended."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from harness.support import eventually
from kvpool.protocol.layout import MAX_SLOTS, size_for, slots_in
from kvpool_common.api.reports import Report
from kvpool_common.policy import Policy
from kvpool_metaserver.directory import ownership
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.checkpoints import Checkpoints
from kvpool_sidecar.cache.leases import MAX_LEASES, Leases, TooManyLeases
from kvpool_sidecar.fetch.fetcher import MAX_ERRANDS, Fetcher
from tests.unit.nodes import Node, keys


@pytest.fixture
def leases():
    node = Node(2)
    node.save(1)
    return Leases(node.pool, Checkpoints(node.pool))


def test_a_read_lease_past_the_limit_is_refused_and_pins_nothing(leases):
    for lease in range(MAX_LEASES):
        leases.read("engine", lease, keys(1), expires=1)

    with pytest.raises(TooManyLeases, match=str(MAX_LEASES)):
        leases.read("peer", 0, keys(1), expires=1)

    leases.release_all("engine")
    assert leases.pool.slots.leased_count == 0
    assert len(leases.read("peer", 0, keys(1), expires=1)) == 1


def test_a_write_lease_past_the_limit_is_refused_to_that_engine_alone(leases):
    for lease in range(MAX_LEASES):
        leases.write("greedy", lease, keys(1))

    with pytest.raises(TooManyLeases, match=str(MAX_LEASES)):
        leases.write("greedy", MAX_LEASES, keys(2))

    leases.write("other", 0, keys(2))
    assert leases.commit("other", 0) == 1


def test_an_errand_past_the_limit_is_declined_until_some_have_ended():
    fetcher, go_on = Fetcher(None, None, None, SimpleNamespace(agent=None)), threading.Event()

    def locate():
        return fetcher.locate(keys(1), np.zeros(1, bool), then=lambda found: go_on.wait())

    try:
        taken = [locate() for _ in range(MAX_ERRANDS + 1)]
    finally:
        go_on.set()

    assert taken == [True] * MAX_ERRANDS + [False]
    eventually(locate)


def test_a_file_with_room_for_more_slots_than_the_limit_leaves_the_rest_unused():
    assert slots_in(size_for(2 * MAX_SLOTS, 64), 64) == MAX_SLOTS


def test_a_full_directory_refuses_new_blocks_and_keeps_those_that_it_has(monkeypatch):
    monkeypatch.setattr(ownership, "MAX_BLOCKS", 8)
    directory = Directory(Policy.TWO_CLASS)
    first, second = directory.join(), directory.join()
    directory.apply(first, Report(1, saved=keys(*range(6))))

    with pytest.raises(ownership.DirectoryFull, match="Split the pool"):
        directory.apply(second, Report(1, saved=keys(0, 6, 7, 8)))

    assert directory.redundancy()[:2] == (6, 6)
    directory.apply(first, Report(2, removed=keys(0, 1, 2), saved=keys(6, 7, 8)))
    assert directory.owners(keys(0, 8)).any(1).tolist() == [False, True]
