"""An engine looks keys up in the sidecar's own index, so it waits for nothing, and must follow that index's life."""

import os
from contextlib import closing
from pathlib import Path

from harness.support import eventually
from tests.live.faults.parts import BLOCK, SLOTS, frozen, keys_of, restart_daemon


def test_a_frozen_daemon_holds_up_no_lookup(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("a", 3)
    engine.save(keys[:2])
    engine.barrier()

    with frozen(sidecar.daemon_pid()):
        assert engine.lookup(keys).tolist() == [True, True, False]


def test_a_lookup_follows_other_engines_saves_and_evictions(sidecar, attach):
    engine, other, keys = attach(sidecar), attach(sidecar), keys_of("a", SLOTS)

    other.save(keys)
    assert all(engine.has(keys))

    other.churn()
    assert not any(engine.has(keys))


def test_a_lookup_follows_a_new_daemon(sidecar, attach):
    engine, old, new = attach(sidecar), keys_of("old", 2), keys_of("new", 2)
    engine.save(old)

    restart_daemon(sidecar, engine)
    engine.save(new)

    assert engine.has(old) == engine.has(new) == [True, True]


def test_a_lookup_finds_nothing_after_a_reset_or_without_a_sidecar(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("a", 2)
    engine.save(keys)
    engine.reset()
    assert not engine.lookup(keys).any()

    engine.save(keys)
    assert all(engine.has(keys))
    with frozen(sidecar.daemon_pid()):
        engine.attachment.connection.cut()
        assert not engine.lookup(keys).any()


def test_lookups_are_counted(sidecar, attach):
    engine, before = attach(sidecar), sidecar.get("/v1/stats")["lookups"]

    for _ in range(3):
        engine.lookup(keys_of("a", 1))
        engine.add_stats(misses=0)
    engine.barrier()

    assert sidecar.get("/v1/stats")["lookups"] == before + 3


def test_a_new_carving_leaves_no_index_behind(sidecar, attach):
    def open_indexes():
        folder = Path(f"/proc/{sidecar.daemon_pid()}/fd")
        return {fd.stat().st_ino for fd in folder.iterdir() if "kvpool-index" in os.path.realpath(fd)}

    for blocks in (2, 3, 1):
        with closing(attach(sidecar, block_bytes=blocks * BLOCK)) as engine:
            engine.save(keys_of("a", 1))
            assert engine.has(keys_of("a", 2)) == [True, False]

    eventually(lambda: len(open_indexes()) == 1)
