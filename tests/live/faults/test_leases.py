"""No slot changes hands while a process may write to it, and no reader keeps bytes from one that did."""

import os
from contextlib import closing

import numpy as np
import pytest

import kvpool
from harness.support import eventually, hashes_of
from kvpool import client
from kvpool.protocol import messages
from kvpool.session.session import attach_rank
from tests.live.faults.parts import (
    BLOCK,
    FINGERPRINT,
    SLOTS,
    after_upkeep,
    content,
    frozen,
    half_done_writer,
    keys_of,
    leased,
    raw_connection,
    replies,
)


@pytest.fixture
def pool(sidecar):
    with kvpool.connect(sidecar.socket, fingerprint=FINGERPRINT, block_bytes=BLOCK) as pool:
        eventually(lambda: pool._session.attachment.connection)
        yield pool


@pytest.fixture
def before_the_copy(monkeypatch):
    """Have the public client stall between its check of a grant and its copy."""

    def install(meanwhile):
        copy_rows = client.copy_rows
        monkeypatch.setattr(client, "copy_rows", lambda *arguments: (meanwhile(), copy_rows(*arguments)))

    return install


def test_a_key_is_published_only_by_its_commit(sidecar, attach):
    writer, reader, keys = attach(sidecar), attach(sidecar), keys_of("a", 2)

    grant = writer.begin(keys)
    assert reader.has(keys) == [False, False]

    assert writer.commit(grant) == 2
    assert reader.load(keys) == 2


def test_a_reset_clears_keys_at_once_but_frees_a_slot_only_when_its_last_lease_ends(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("a", 2)
    engine.save(keys)
    first, last = engine.lease_for_read(keys), engine.lease_for_read(keys)

    sidecar.post("/v1/reset")
    engine.release(first, hit=False)

    assert engine.has(keys) == [False, False]
    assert engine.churn() == SLOTS - 2
    assert np.array_equal(engine.attachment.mapping.blocks(last)[last.slots], content(keys))
    engine.release(last, hit=False)
    assert engine.churn() == SLOTS


def test_a_reset_voids_an_open_write_but_leaves_it_its_slots(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("a", 2)
    grant = engine.begin(keys)

    sidecar.post("/v1/reset")

    assert engine.churn() == SLOTS - 2
    assert engine.commit(grant) == 0
    assert engine.has(keys) == [False, False]
    assert leased(sidecar) == 0


def test_a_read_lease_expires_and_an_older_write_lease_does_not(sidecar, attach):
    engine, read, written = attach(sidecar), keys_of("read", 3), keys_of("written", 2)
    engine.save(read)
    write = engine.begin(written)
    engine.lease_for_read(read)
    assert leased(sidecar) == 5

    eventually(lambda: leased(sidecar) < 5, 90)

    assert engine.churn() == SLOTS - 2
    assert engine.commit(write) == engine.load(written) == 2


def test_a_dead_schedulers_write_lease_lasts_while_one_of_its_ranks_lives(sidecar):
    with (
        half_done_writer(sidecar, "engine") as scheduler,
        closing(attach_rank(sidecar.socket, engine="engine")) as rank,
    ):
        eventually(lambda: rank.connection)
        scheduler.kill()
        scheduler.wait()
        eventually(lambda: sidecar.get("/v1/status")["engines"] == 0)

        after_upkeep(sidecar)
        assert leased(sidecar) == 2

    eventually(lambda: leased(sidecar) == 0)


def test_closing_a_pool_frees_no_slot_that_another_thread_still_copies_to(sidecar, pool, before_the_copy):
    held = []

    def close():
        pool.close()
        after_upkeep(sidecar)
        held.append(leased(sidecar))

    before_the_copy(close)

    assert pool.save(hashes_of("a", 2), bytes(2 * BLOCK)) == 0
    assert held == [2]
    eventually(lambda: leased(sidecar) == 0)


def test_a_slots_generation_rises_before_a_writer_gets_it(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("a", 1)
    engine.save(keys)
    lapsed = engine.lease_for_read(keys)
    engine.release(lapsed, hit=False)
    assert engine.attachment.mapping.blocks(lapsed) is not None

    engine.reserve(keys_of("b", SLOTS))

    assert engine.attachment.mapping.blocks(lapsed) is None


def test_an_aborted_writes_grant_no_longer_holds(sidecar, attach):
    engine = attach(sidecar)
    grant = engine.begin(keys_of("a", 1))

    engine.abort(grant)
    engine.barrier()

    assert engine.attachment.mapping.blocks(grant) is None


def test_a_load_whose_slots_were_taken_during_the_copy_is_zeroed_and_reported(sidecar, pool, attach, before_the_copy):
    other, out = attach(sidecar), bytearray(b"\1" * 2 * BLOCK)
    other.save(keys_of("a", 2))

    def lose_the_lease():
        pool._session.attachment.connection.cut()
        eventually(lambda: other.churn() == SLOTS)

    before_the_copy(lose_the_lease)

    assert pool.load(hashes_of("a", 2), out) == 0
    assert out == bytes(2 * BLOCK)


def test_a_new_carving_is_made_in_place_and_voids_every_grant(sidecar, attach):
    def first_block_of_a_new_carving(name):
        attach(sidecar, block_bytes=2 * BLOCK).close()
        with closing(attach(sidecar)) as engine:
            engine.save(keys_of(name, 1))
            return engine.attachment.mapping, engine.lease_for_read(keys_of(name, 1))

    file = (sidecar.pool_dir / "pool").stat()
    mapping, old = first_block_of_a_new_carving("old")
    assert mapping.blocks(old) is not None

    _, new = first_block_of_a_new_carving("new")

    assert new.slots.tolist() == old.slots.tolist()
    assert mapping.blocks(old) is None
    assert os.path.samestat(file, (sidecar.pool_dir / "pool").stat())


def test_the_pool_is_not_carved_again_while_a_detached_engine_may_write(sidecar, attach):
    engine = attach(sidecar)
    view = engine.attachment.mapping.blocks(engine.begin(keys_of("a", 1)))
    engine.close()

    with pytest.raises(AssertionError, match="still None"):
        attach(sidecar, block_bytes=2 * BLOCK, seconds=1)
    assert sidecar.get("/v1/classes")["blockBytes"] == BLOCK

    del view
    eventually(lambda: sidecar.get("/v1/classes")["blockBytes"] == 2 * BLOCK)


def test_an_engine_that_attaches_again_keeps_the_writes_that_it_lists_and_loses_the_others(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("listed", 2)
    listed, link = engine.begin(keys), engine.attachment.connection
    engine._ask(messages.Reserve(keys_of("its grant was lost", 3).tobytes(), None))
    assert leased(sidecar) == 5

    link.cut()
    engine.wait_for_new_link(link)

    assert engine.churn() == SLOTS - 2
    assert engine.commit(listed) == engine.load(keys) == 2


def test_an_engine_that_attaches_again_has_its_old_connection_closed_first(sidecar, attach):
    engine = attach(sidecar)
    view = engine.attachment.mapping.memory  # so that it still counts as a writer
    engine.close()

    with raw_connection(sidecar) as old, raw_connection(sidecar) as new:
        for connection in (old, new):
            connection.sendall(messages.frame(1, engine.hello()))
            assert next(replies(connection)) == messages.Attached(len(view))

        with pytest.raises(BrokenPipeError):
            old.sendall(messages.frame(2, messages.Reserve(keys_of("late", 1).tobytes(), None)))


def test_a_handshake_that_its_engine_gave_up_on_ends_no_later_write(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("a", 2)
    grant = engine.begin(keys)

    with frozen(sidecar.daemon_pid()), raw_connection(sidecar) as abandoned:
        abandoned.sendall(messages.frame(1, engine.hello()))
    after_upkeep(sidecar)

    assert leased(sidecar) == 2
    eventually(lambda: engine.attachment.connection)
    assert engine.commit(grant) == 2


def test_an_engine_needs_the_socket_alone_and_not_its_folder(sidecar):
    elsewhere = sidecar.pool_dir / "socket"
    os.link(sidecar.socket, elsewhere)  # as when the socket alone is mounted into a container

    with kvpool.connect(elsewhere, fingerprint=FINGERPRINT, block_bytes=BLOCK) as pool:
        assert eventually(lambda: pool.save(hashes_of("a", 1), bytes(BLOCK))) == 1
