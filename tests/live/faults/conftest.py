"""Daemons are dear to start, so the tests share them. Each test finds them running, with empty pools."""

import gc

import pytest

from harness.support import eventually
from kvpool_cli.local.fleet import Fleet
from tests.live.faults.parts import SIZE, leased


@pytest.fixture(scope="package")
def _lone_fleet():
    with Fleet() as fleet:
        fleet.sidecar(size=SIZE)
        yield fleet


@pytest.fixture(scope="package")
def _sharing_fleet():
    with Fleet() as fleet:
        metaserver = fleet.metaserver(start=False)
        fleet.sidecar(size=SIZE), fleet.sidecar(size=SIZE)
        fleet.wait_ready()
        metaserver.start()  # last, since the parts may start in any order
        yield fleet, metaserver


def _emptied(fleet):
    gc.collect()  # a closed engine counts as a writer while a view of its pool is left
    fleet.wait_ready()
    for sidecar in fleet.sidecars:
        eventually(lambda sidecar=sidecar: not leased(sidecar) and not sidecar.get("/v1/status")["engines"], 60)
        sidecar.post("/v1/reset")
    return fleet.sidecars


@pytest.fixture
def sidecar(_lone_fleet):
    yield _emptied(_lone_fleet)[0]
    print(_lone_fleet.sidecars[0].log()[-4000:])


@pytest.fixture
def metaserver(_sharing_fleet):
    return _sharing_fleet[1]


@pytest.fixture
def pair(_sharing_fleet):
    """Two sidecars that share."""
    yield _emptied(_sharing_fleet[0])
    print(*(sidecar.log()[-4000:] for sidecar in _sharing_fleet[0].sidecars), sep="\n")
