"""Past a limit the work is refused, nothing is lost, and there is room again once some has ended."""

import pytest

from kvpool.protocol.layout import MAX_SLOTS, size_for, slots_in
from kvpool_sidecar.cache.leases import Holder, HolderKind, Leases, TooManyLeases
from tests.unit.nodes import Node, keys

MAX_LEASES = 100
ENGINE, OTHER = (Holder(0, HolderKind.ENGINE, name) for name in ("greedy", "other"))


@pytest.fixture
def leases(monkeypatch):
    monkeypatch.setattr("kvpool_sidecar.cache.leases.MAX_LEASES", MAX_LEASES)
    node = Node(2)
    node.save(1)
    return Leases(node.pool)


def test_a_read_lease_past_the_limit_is_refused_and_pins_nothing(leases):
    for lease in range(MAX_LEASES):
        leases.read(ENGINE, lease, keys(1), expires=1)

    with pytest.raises(TooManyLeases, match=str(MAX_LEASES)):
        leases.read(OTHER, 0, keys(1), expires=1)

    leases.release_all(ENGINE)
    assert leases.pool.slots.leased_count == 0
    assert len(leases.read(OTHER, 0, keys(1), expires=1)) == 1


def test_a_write_lease_past_the_limit_is_refused_to_that_engine_alone(leases):
    for lease in range(MAX_LEASES):
        leases.write(ENGINE, lease, keys(1))

    with pytest.raises(TooManyLeases, match=str(MAX_LEASES)):
        leases.write(ENGINE, MAX_LEASES, keys(2))

    leases.write(OTHER, 0, keys(2))
    assert leases.commit(OTHER, 0) == 1


def test_a_file_with_room_for_more_slots_than_the_limit_leaves_the_rest_unused():
    assert slots_in(size_for(2 * MAX_SLOTS, 64), 64) == MAX_SLOTS
