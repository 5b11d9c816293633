import functools

import pytest

from harness.engine.hybrid_pods import Pods
from harness.support import eventually
from kvpool_cli.local.fleet import Fleet
from tests.engine.hybrid.modelless_proxy import Modelless


@pytest.fixture(scope="module")
def pods():
    with Fleet() as fleet:
        yield Pods(fleet)


@pytest.fixture(scope="module")
def schedulers(nursery):
    """One process for all engines with no model. Its environment is that of a KVPool that asks for checkpoints."""
    with nursery.process(env={"KVPOOL_DECODE_CHECKPOINTS": "2"}) as process:
        process.call("tests.engine.hybrid.modelless:prepare")
        yield process


@pytest.fixture
def modelless(schedulers, pods):
    pods.begin()
    yield functools.partial(Modelless, schedulers)
    schedulers.call("tests.engine.hybrid.modelless:stop_all")
    eventually(lambda: not any(sidecar.get("/v1/status")["engines"] for sidecar in (pods.here, pods.there)))
