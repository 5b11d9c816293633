import pytest

from harness.engine.nursery import Nursery


@pytest.fixture(scope="session")
def nursery():
    """Engines of fixtures with a wider scope come from here, and end by `with`."""
    with Nursery() as nursery:
        yield nursery


@pytest.fixture
def engines(nursery):
    """The nursery, ending all that the test starts."""
    started = nursery.started()
    yield nursery
    nursery.kill_since(started)
