"""An engine gives back the memory of a pool's file that its sidecar has lost, and keeps that of one it still has."""

import shutil
import weakref
from contextlib import closing

from harness.support import eventually
from kvpool.session.session import attach_rank


def test_a_sidecar_that_waits_for_memory_gets_back_that_of_the_file_it_lost(fleet):
    sidecar = fleet.sidecar()
    fleet.wait_ready()
    with closing(attach_rank(sidecar.socket, engine="engine")) as rank:
        memory = weakref.ref(eventually(lambda: rank.mapping).memory)
        sidecar.kill()
        shutil.rmtree(sidecar.pool_dir)

        sidecar.flags += ["--size", "64Ti"]
        sidecar.start()

        eventually(lambda: memory() is None, 90)


def test_an_engine_keeps_its_mapping_while_the_same_file_waits_for_memory(fleet):
    sidecar = fleet.sidecar()
    fleet.wait_ready()
    with closing(attach_rank(sidecar.socket, engine="engine")) as rank:
        mapping, flags = eventually(lambda: rank.mapping), sidecar.flags
        sidecar.kill()

        sidecar.flags = [*flags, "--size", "64Ti"]
        sidecar.start()
        eventually(lambda: "memory" in sidecar.get("/v1/status")["notices"], 90)
        rank._attach()  # one refused try for certain
        sidecar.kill()
        sidecar.flags = flags
        sidecar.start()

        eventually(lambda: rank.connection, 90)
        assert rank.mapping is mapping
