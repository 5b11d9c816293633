"""Whatever is deleted beside the socket, a writer keeps its slots while it has a process, and loses them then."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from harness.support import eventually
from kvpool.session.session import attach_rank
from kvpool_cli.local.fleet import Fleet
from tests.live.faults.parts import (
    SIZE,
    SLOTS,
    after_upkeep,
    frozen,
    half_done_writer,
    keys_of,
    leased,
    restart_daemon,
)


@pytest.fixture(scope="module")
def _sidecar_apart():
    """Its socket has a folder of its own, which the tests destroy."""
    with Fleet() as fleet:
        sidecar = fleet.sidecar(size=SIZE, start=False)
        sidecar.socket = str(fleet.folder / "run" / "socket")
        sidecar.flags += ["--socket", sidecar.socket]
        sidecar.start()
        fleet.wait_ready()
        yield sidecar


@pytest.fixture
def sidecar(_sidecar_apart):
    eventually(lambda: leased(_sidecar_apart) == 0)
    _sidecar_apart.post("/v1/reset")
    return _sidecar_apart


def replace_the_folder(sidecar):
    """Only the socket is put back, so that other engines can still ask for slots."""
    socket = Path(sidecar.socket)
    old = socket.parent.rename(socket.parent.with_name("old"))
    socket.parent.mkdir()
    (old / socket.name).rename(socket)
    shutil.rmtree(old)


def test_a_rank_keeps_its_dead_schedulers_slots_when_the_sockets_folder_is_replaced(sidecar, attach):
    with (
        half_done_writer(sidecar, "engine") as scheduler,
        closing(attach_rank(sidecar.socket, engine="engine")) as rank,
    ):
        eventually(lambda: rank.connection)
        replace_the_folder(sidecar)
        scheduler.kill()
        scheduler.wait()
        eventually(lambda: sidecar.get("/v1/status")["engines"] == 0)

        assert attach(sidecar).churn() == SLOTS - 2

    eventually(lambda: leased(sidecar) == 0)


def test_a_frozen_writer_keeps_its_slots_when_the_folder_goes_before_and_after_a_restart(sidecar, attach):
    with half_done_writer(sidecar) as writer, frozen(writer.pid):
        shutil.rmtree(Path(sidecar.socket).parent)
        restart_daemon(sidecar)
        assert attach(sidecar).churn() == SLOTS - 2

        replace_the_folder(sidecar)
        after_upkeep(sidecar)
        assert attach(sidecar).churn() == SLOTS - 2

        writer.kill()
        eventually(lambda: leased(sidecar) == 0)


def test_a_write_to_a_deleted_pool_file_does_not_reach_the_next_daemons(sidecar, attach):
    engine, keys = attach(sidecar), keys_of("a", SLOTS)
    grant = engine.begin(keys_of("late", 2))
    view = engine.attachment.mapping.blocks(grant)

    shutil.rmtree(sidecar.pool_dir)
    restart_daemon(sidecar)
    other = attach(sidecar)
    assert other.save(keys) == SLOTS
    view[:] = 0

    assert engine.commit(grant) == 0
    assert other.load(keys) == SLOTS
