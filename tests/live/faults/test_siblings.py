"""The engines of a pod share a pool, and each resets or retires for itself alone."""

from harness.support import eventually
from tests.live.faults.parts import keys_of, restart_daemon

OLD, NEW = keys_of("old", 2), keys_of("new", 2)


def resident(sidecar):
    return sum(each["blocks"] for each in sidecar.get("/v1/classes")["classes"].values())


def test_the_only_engines_reset_empties_the_pool(sidecar, attach):
    engine, gone = attach(sidecar), attach(sidecar)
    engine.save(OLD)
    gone.close()
    eventually(lambda: sidecar.get("/v1/status")["engines"] == 1)

    engine.reset()

    assert resident(sidecar) == 0


def test_an_engine_that_has_reset_finds_nothing_older_while_its_sibling_does(sidecar, attach):
    engine, sibling = attach(sidecar), attach(sidecar)
    engine.save(OLD)

    engine.reset()
    sibling.save(NEW)

    assert (engine.has(OLD), engine.locate(OLD).result().found.tolist()) == ([False] * 2, [False] * 2)
    assert (engine.lease_for_read(OLD), engine.load(OLD)) == (None, 0)
    assert (engine.load(NEW), sibling.load(OLD)) == (2, 2)
    eventually(lambda: not sidecar.get("/v1/stats")["leased"])


def test_a_write_that_began_before_the_reset_is_forgotten_too(sidecar, attach):
    engine, sibling = attach(sidecar), attach(sidecar)
    grant = sibling.begin(OLD)

    engine.reset()
    sibling.commit(grant)

    assert (engine.load(OLD), sibling.load(OLD)) == (0, 2)


def test_a_forgotten_block_is_written_anew_when_the_engine_saves_it(sidecar, attach):
    engine, sibling = attach(sidecar), attach(sidecar)
    sibling.save(OLD)
    engine.reset()

    grant = engine.begin(OLD)
    engine.commit(grant)

    assert grant.new.tolist() == [0, 1]
    assert (engine.load(OLD), sibling.load(OLD), resident(sidecar)) == (2, 2, 2)


def test_blocks_leave_the_pool_once_every_engine_has_forgotten_them(sidecar, attach):
    first, second = attach(sidecar), attach(sidecar)
    first.save(OLD)
    first.reset()
    first.save(NEW)

    second.reset()
    assert (resident(sidecar), first.load(NEW), second.load(NEW)) == (2, 2, 0)

    first.reset()
    assert resident(sidecar) == 0


def test_a_new_daemon_gives_no_forgotten_block_back(sidecar, attach):
    engine, sibling = attach(sidecar), attach(sidecar)
    engine.save(OLD)
    engine.reset()

    restart_daemon(sidecar, engine, sibling)

    assert (engine.load(OLD), sibling.load(OLD)) == (0, 2)


def test_a_retired_engine_is_not_counted_by_this_daemon_or_the_next(sidecar, attach):
    engine, sibling = attach(sidecar), attach(sidecar)

    engine.retire()
    engine.barrier()
    assert sidecar.get("/v1/status")["engines"] == 1

    restart_daemon(sidecar, engine, sibling)
    assert sidecar.get("/v1/status")["engines"] == 1


def test_a_retired_engine_keeps_no_block_through_a_siblings_reset_and_its_own_takes_none(sidecar, attach):
    retired, sibling = attach(sidecar), attach(sidecar)
    sibling.save(OLD)
    retired.retire()

    retired.reset()
    assert sibling.load(OLD) == 2

    sibling.save(NEW)
    sibling.reset()
    assert resident(sidecar) == 0
