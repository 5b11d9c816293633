import pytest
from packaging.specifiers import SpecifierSet

from harness.engine.nursery import Nursery
from harness.engine.releases import RELEASE


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


def _applies(item):
    return all(RELEASE in SpecifierSet(*mark.args) for mark in item.iter_markers("vllm"))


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
