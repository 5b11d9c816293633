from contextlib import ExitStack

import pytest

from tests.disk.pods import Pods


@pytest.fixture
def pods(fleet, tmp_path):
    with ExitStack() as stack:
        yield Pods(fleet, tmp_path / "volume", stack)
