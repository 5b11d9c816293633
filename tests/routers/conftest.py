import pytest

from harness.network import Network
from tests.engine.conftest import engines, nursery  # noqa: F401 (fixtures)


@pytest.fixture(scope="session", autouse=True)
def _network():
    """All that the tests start is in it: the routers and vLLM's publisher listen on every address."""
    Network()
