import itertools

import pytest

from kvpool.protocol.messages import Checkpoint
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.leases import Holder, HolderKind, Leases
from tests.unit.nodes import Node, keys

ENGINE = Holder(0, HolderKind.ENGINE, "e")


class Engine(Node):
    def __init__(self, policy):
        super().__init__(8, directory=Directory(policy))
        self.leases, self.ids = Leases(self.pool), itertools.count()

    def store(self, *blocks, request=None, group=0):
        for block in blocks:
            lease = next(self.ids)
            self.leases.write(ENGINE, lease, keys(block), checkpoint=request and Checkpoint(request, group, block, 2))
            self.leases.commit(ENGINE, lease)


@pytest.fixture(params=list(POLICIES))
def engine(request):
    return Engine(POLICIES[request.param])


def test_a_long_answer_leaves_its_two_latest_states_in_pool_and_directory(engine):
    engine.store(*range(100), request="a")
    engine.report()

    assert engine.resident == {98, 99}
    assert engine.directory.redundancy().blocks == 2
    assert (engine.pool.counts.checkpoints_admitted, engine.pool.counts.checkpoints_withdrawn) == (100, 98)


def test_each_cache_group_keeps_its_own_two(engine):
    for position in range(3):
        engine.store(position, request="a"), engine.store(10 + position, request="a", group=1)

    assert engine.resident == {1, 2, 11, 12}


def test_a_withdrawn_state_keeps_its_slot_while_it_is_read(engine):
    engine.store(1, 2, request="a")
    slots = engine.pool.pin(keys(1))
    generation = engine.table.generations[slots]

    engine.store(3, request="a")
    assert engine.resident == {2, 3}
    assert engine.save(*range(10, 18)) == 7
    assert engine.table.generations[slots] == generation

    engine.pool.unpin(slots)
    assert engine.pool.slots.free_count == 1


def test_a_state_stays_until_the_last_request_gives_it_up(engine):
    engine.store(1, request="a"), engine.store(1, request="b")

    engine.store(2, 3, request="a")
    assert 1 in engine.resident

    engine.store(4, 5, request="b")
    assert 1 not in engine.resident


def test_a_finished_request_keeps_its_claims(engine):
    engine.store(1, 2, request="a")
    engine.leases.end_claims(ENGINE, "a")

    engine.store(1, 2, 3, 4, 5, request="b")

    assert engine.resident == {1, 2, 4, 5}


def test_prompt_states_and_fetched_copies_are_never_withdrawn(engine):
    engine.store(1), engine.fetch(2)
    engine.store(1, 2, 3, request="a")
    engine.store(3)

    engine.store(4, 5, 6, request="a")

    assert engine.resident == {1, 2, 3, 5, 6}


def test_only_loads_and_fetches_of_decode_states_count_as_checkpoint_hits(engine):
    engine.store(1), engine.store(2, request="a"), engine.fetch(3)

    def hits_after(*blocks, reader=ENGINE, used=True):
        engine.leases.read(reader, 0, keys(*blocks), expires=1)
        engine.leases.release(reader, 0, used=used)
        return engine.pool.counts.checkpoint_hits

    assert hits_after(1, 3) == 0
    assert hits_after(2, used=False) == 0
    assert hits_after(1, 2) == 1
    assert hits_after(2, reader=Holder(0, HolderKind.PEERS, "agent")) == 2

    engine.pool.reset()
    engine.save(*range(8))
    assert hits_after(*range(8)) == 2


def test_a_claim_on_an_evicted_state_does_not_touch_its_successor(engine):
    engine.store(1, 2, request="a")
    engine.pool.reset()
    engine.store(1, 2, request="b")

    engine.store(3, 4, request="a")

    assert engine.resident == {1, 2, 3, 4}
