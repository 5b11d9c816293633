"""A fetch is kept only if its source vouches for it afterwards, and sharing resumes after any part has failed."""

import shutil

import pytest

from harness.support import eventually
from tests.faults import directory_errors
from tests.live.faults.parts import (
    BLOCK,
    SLOTS,
    agent_of,
    classes,
    counts_as_writer,
    frozen,
    keys_of,
    leased,
    restart_daemon,
)
from tests.live.peer_calls import lease, relayed, release


@pytest.fixture
def engines(pair, attach):
    return [attach(sidecar) for sidecar in pair]


@pytest.fixture
def sharing_resumes(pair, metaserver, engines):
    def check():
        for source, reader in (engines, engines[::-1]):
            keys = keys_of(source.name, 2)
            eventually(lambda s=source, r=reader, keys=keys: s.save(keys) == r.load(keys) == 2, 90)
        eventually(lambda: not directory_errors(metaserver, pair))
        eventually(lambda: not any(map(leased, pair)))

    return check


def test_a_fetch_whose_lease_did_not_hold_is_not_committed(pair, metaserver, engines):
    (source, reader), keys = engines, keys_of("a", 2)
    source.save(keys)
    lapsed = lease(pair[0], keys)
    assert release(pair[0], lapsed.lease)
    assert source.churn() == SLOTS

    with relayed(metaserver, pair[0], lapsed, keys) as relay:
        eventually(lambda: relay.heartbeat() and reader.load(keys) == 0 and relay.releases)

    assert reader.has(keys) == [False, False]
    assert leased(pair[1]) == 0


def test_a_read_that_fails_is_not_committed_although_its_lease_held(pair, metaserver, engines):
    (source, reader), keys = engines, keys_of("a", 2)
    source.save(keys)
    offer = lease(pair[0], keys)
    offer.slot_zero = 0  # outside the memory that the source registered
    other_keys = keys_of("listed by the relay alone", 2)

    with relayed(metaserver, pair[0], offer, other_keys) as relay:
        eventually(lambda: relay.heartbeat() and reader.load(other_keys) == 0 and relay.releases)

    assert reader.has(other_keys) == [False, False]
    assert leased(pair[1]) == 0


def test_a_peer_with_another_block_size_gets_no_lease(pair, engines):
    keys = keys_of("a", 2)
    engines[0].save(keys)
    agent_of(pair[0])

    assert not lease(pair[0], keys, 2 * BLOCK).slots
    assert leased(pair[0]) == 0


def test_a_lease_does_not_hold_once_the_agent_that_it_named_is_gone(pair, engines, sharing_resumes):
    keys, agent = keys_of("a", 2), agent_of(pair[0])
    engines[0].save(keys)
    stale = lease(pair[0], keys)

    agent.kill()
    eventually(lambda: not agent.is_running())
    agent_of(pair[0])

    assert not release(pair[0], stale.lease)
    sharing_resumes()


def test_a_restarted_daemon_disowns_earlier_leases_and_offers_its_blocks_again(pair, engines, sharing_resumes):
    (source, reader), keys = engines, keys_of("a", 4)
    source.save(keys)
    eventually(lambda: reader.load(keys[:1]))
    earlier = lease(pair[0], keys)

    restart_daemon(pair[0], source)

    assert not release(pair[0], earlier.lease)
    eventually(lambda: reader.load(keys) == 4)
    assert (classes(pair[0]), classes(pair[1])) == ((4, 0), (0, 4))
    sharing_resumes()


def test_the_agent_counts_as_a_writer_until_it_is_dead(pair, engines):
    engines[0].save(keys_of("a", 1))
    agent, offer = agent_of(pair[0]), lease(pair[0], keys_of("a", 1))
    release(pair[0], offer.lease)
    assert counts_as_writer(pair[0], offer.agent)

    agent.kill()

    eventually(lambda: not counts_as_writer(pair[0], offer.agent))


def test_a_late_read_fails_the_load_but_keeps_its_slots_until_it_has_ended(pair, metaserver, engines, sharing_resumes):
    (source, reader), keys = engines, keys_of("a", 2)
    source.save(keys), source.save(keys_of("connects the agents", 1))
    eventually(lambda: reader.load(keys_of("connects the agents", 1)))
    stalled = frozen(pair[0].pid, pair[0].daemon_pid(), agent_of(pair[0]).pid)

    with relayed(metaserver, pair[0], lease(pair[0], keys), keys) as relay, stalled:
        eventually(lambda: relay.heartbeat() and reader.load(keys) == 0 and leased(pair[1]) == 2)
        assert reader.churn() == SLOTS - 2

    sharing_resumes()


def test_another_owner_is_tried_within_the_same_load(pair, metaserver, engines):
    source, reader = engines

    def loads_despite_the_relay(keys):
        source.save(keys)
        eventually(source.sync_directory)
        unknown = lease(pair[0], keys)
        release(pair[0], unknown.lease)
        with relayed(metaserver, pair[0], unknown, keys) as relay:
            return reader.load(keys) == 2 and relay.releases

    attempts = (keys_of(attempt, 2) for attempt in range(1000))  # which owner comes first is chance
    eventually(lambda: loads_despite_the_relay(next(attempts)))


def test_a_frozen_agent_is_replaced(pair, sharing_resumes):
    agent = agent_of(pair[0])

    with frozen(agent.pid):
        eventually(lambda: not agent.is_running())

    sharing_resumes()


def test_local_hits_go_on_without_the_metaserver_and_a_new_one_learns_all(metaserver, engines, sharing_resumes):
    (source, reader), before, during = engines, keys_of("before", 2), keys_of("during", 2)
    source.save(before)

    metaserver.kill()
    try:
        assert source.save(during) == source.load(before) == 2
        assert reader.load(during) == 0
    finally:
        metaserver.start()

    eventually(lambda: reader.load(before) == reader.load(during) == 2, 90)
    sharing_resumes()


def test_sharing_resumes_after_a_frozen_metaserver(metaserver, engines, sharing_resumes):
    (source, reader), keys = engines, keys_of("a", 2)

    with frozen(metaserver.pid):
        assert source.save(keys) == source.load(keys) == 2
        assert reader.load(keys) == 0
        eventually(lambda: not source.pool_info.sharing)

    sharing_resumes()


def test_a_silent_member_is_hidden_until_it_is_heard_again(pair, metaserver, sharing_resumes):
    with frozen(pair[0].pid, pair[0].daemon_pid()):
        eventually(lambda: [member["address"] for member in metaserver.get("/v1/members")] == [pair[1].listen])

    sharing_resumes()


def test_a_sidecar_that_is_replaced_by_an_empty_one_at_its_address_is_used_afresh(pair, engines, sharing_resumes):
    (source, reader), keys = engines, keys_of("a", 4)
    source.save(keys)
    eventually(lambda: reader.load(keys[:1]))
    link = source.attachment.connection

    pair[0].kill()
    shutil.rmtree(pair[0].pool_dir)
    pair[0].start()
    source.wait_for_new_link(link)

    sharing_resumes()
    assert reader.load(keys) == 1


def test_on_sigterm_a_sidecar_leaves_lets_a_running_read_end_and_exits(pair, metaserver, engines):
    source, keys, agent = engines[0], keys_of("a", 2), agent_of(pair[0])
    source.save(keys)
    running, link = lease(pair[0], keys), source.attachment.connection

    pair[0].terminate()
    try:
        eventually(lambda: not lease(pair[0], keys[:0]).agent)  # it takes no new lease
        eventually(lambda: pair[0].listen not in [member["address"] for member in metaserver.get("/v1/members")])
        assert release(pair[0], running.lease)
        eventually(lambda: not pair[0].running)
    finally:
        status = pair[0].stop()
        pair[0].start()

    assert status == 0
    assert "Stopped." in pair[0].log()
    eventually(lambda: not agent.is_running() or agent.status() == "zombie")
    source.wait_for_new_link(link)
    assert source.load(keys) == 2
