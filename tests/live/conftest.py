from contextlib import ExitStack, closing

import pytest

from harness.support import eventually
from tests.live.faults.parts import Engine


@pytest.fixture
def attach():
    with ExitStack() as stack:

        def attached(sidecar, *, seconds=60, **options):
            engine = stack.enter_context(closing(Engine(sidecar.socket, **options)))
            eventually(lambda: engine.attachment.connection, seconds)
            return engine

        yield attached
