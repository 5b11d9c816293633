"""A pool outlives its daemon and its engines, and is never served from a damaged file."""

import dataclasses
import os
import uuid
from contextlib import closing

import numpy as np
import pytest

import kvpool
from harness.support import eventually, hashes_of
from kvpool.protocol.layout import PAGE_BYTES, Header
from kvpool.session.session import attach_rank
from tests.live.faults.parts import (
    BLOCK,
    FINGERPRINT,
    SIZE,
    SLOTS,
    after_upkeep,
    classes,
    frozen,
    half_done_writer,
    keys_of,
    leased,
    restart_daemon,
)


def test_a_killed_daemon_comes_back_with_each_block_in_its_class_and_none_that_was_reset(sidecar, attach):
    engine, gone, kept = attach(sidecar), keys_of("reset", 9), keys_of("kept", 5)
    engine.save(gone)
    sidecar.post("/v1/reset")
    engine.save(kept)
    engine.demote(kept[3:])
    engine.barrier()
    supervisor = sidecar.pid

    restart_daemon(sidecar, engine)

    assert classes(sidecar) == (3, 2)
    assert engine.load(kept) == 5
    assert not any(engine.has(gone))
    assert sidecar.running
    assert sidecar.pid == supervisor


def test_a_killed_engine_leaves_its_committed_blocks_and_no_half_written_one(sidecar, attach):
    with half_done_writer(sidecar):
        assert leased(sidecar) == 2

    eventually(lambda: leased(sidecar) == 0)
    successor = attach(sidecar)
    assert successor.load(keys_of("whole", 3)) == 3
    assert successor.has(keys_of("half", 2)) == [False, False]
    assert successor.churn() == SLOTS


def test_a_write_that_outlives_its_daemon_keeps_its_slots_until_it_ends(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("open", 2)
    grant = engine.begin(keys)

    restart_daemon(sidecar, engine)

    assert engine.churn() == SLOTS - 2
    assert engine.commit(grant) == 0
    assert engine.has(keys) == [False, False]
    assert engine.churn() == SLOTS


def test_a_new_daemon_frees_half_written_slots_only_once_every_earlier_writer_is_dead(sidecar, attach):
    with (
        half_done_writer(sidecar, "engine") as scheduler,
        closing(attach_rank(sidecar.socket, engine="engine")) as rank,
    ):
        eventually(lambda: rank.connection)
        scheduler.kill()
        restart_daemon(sidecar)

        after_upkeep(sidecar)
        assert leased(sidecar) == 2

    eventually(lambda: leased(sidecar) == 0)
    assert classes(sidecar) == (3, 0)
    assert attach(sidecar).has(keys_of("half", 2)) == [False, False]


def test_a_generation_does_not_repeat_after_a_restart(sidecar, attach):
    attach(sidecar, block_bytes=2 * BLOCK).close()  # so that each slot is written for the first time below
    engine, keys = attach(sidecar), keys_of("a", SLOTS)
    engine.save(keys)
    lapsed = engine.lease_for_read(keys)

    restart_daemon(sidecar, engine)

    assert engine.churn() == SLOTS
    assert engine.attachment.mapping.blocks(lapsed) is None


def test_a_frozen_daemon_means_misses_until_its_supervisor_replaces_it(sidecar):
    hashes, out = hashes_of("a", 1), bytearray(BLOCK)
    with kvpool.connect(sidecar.socket, fingerprint=FINGERPRINT, block_bytes=BLOCK) as pool:
        eventually(lambda: pool.save(hashes, b"x" * BLOCK))

        with frozen(sidecar.daemon_pid()):
            with frozen(sidecar.pid):
                assert pool.load(hashes, out) == 0
                assert pool.save(hashes_of("b", 1), out) == 0
            eventually(lambda: pool.load(hashes, out), 90)

    assert out == b"x" * BLOCK
    assert "The daemon is frozen" in sidecar.log()


def _flip_a_bit_of_the_header(memory, table):
    memory[64] ^= 1  # in its checksum: the other fields are checked in further ways too


def _flip_a_bit_of_a_key(memory, table):
    table.keys[table.states.nonzero()[0][0], 1] ^= 1


def _wipe_the_table(memory, table):
    memory[PAGE_BYTES : 2 * PAGE_BYTES] = 0


def _leave_it_open_across_a_reboot(memory, table):
    dataclasses.replace(Header.read(memory), boot_id=uuid.uuid4().bytes).write(memory)


@pytest.mark.parametrize(
    "damage", [_flip_a_bit_of_the_header, _flip_a_bit_of_a_key, _wipe_the_table, _leave_it_open_across_a_reboot]
)
def test_a_damaged_file_is_formatted_again_in_place_and_never_served(sidecar, attach, damage):
    engine, keys, path = attach(sidecar), keys_of("a", 4), sidecar.pool_dir / "pool"
    engine.save(keys)
    grant, file, formats = engine.lease_for_read(keys), path.stat(), sidecar.log().count("Formatting")
    memory = np.memmap(path, np.uint8, "r+")

    damage(memory, Header.read(memory).table(memory))
    restart_daemon(sidecar, engine)

    assert sidecar.log().count("Formatting") == formats + 1
    assert classes(sidecar) == (0, 0)
    assert engine.attachment.mapping.blocks(grant) is None
    assert engine.save(keys) == engine.load(keys) == 4
    assert os.path.samestat(file, path.stat())


def test_a_formatted_file_voids_an_open_write_and_is_not_carved_until_that_write_ends(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("a", 2)
    grant = engine.begin(keys)

    _flip_a_bit_of_the_header(np.memmap(sidecar.pool_dir / "pool", np.uint8, "r+"), None)
    restart_daemon(sidecar)

    with pytest.raises(AssertionError, match="still None"):
        attach(sidecar, seconds=1)
    assert Header.read(engine.attachment.mapping.memory).slots == 0
    assert engine.attachment.mapping.blocks(grant) is None  # by the pool id alone: the generations are as they were

    engine.abort(grant)
    assert engine.save(keys) == engine.load(keys) == 2


def test_a_smaller_size_does_not_shrink_a_file_that_an_engine_may_map(fleet):
    sidecar = fleet.sidecar(size=SIZE // 2, start=False)
    sidecar.pool_dir.mkdir()
    (sidecar.pool_dir / "pool").write_bytes(bytes(SIZE))

    sidecar.start()
    fleet.wait_ready()

    assert (sidecar.pool_dir / "pool").stat().st_size == SIZE
