"""The scheduler's handle on the pool, and the time that one step may spend on it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvpool.protocol import deadlines
from kvpool.protocol.keys import KeyMaker
from kvpool.session.session import Session


class PoolHandle(NamedTuple):
    session: Session
    maker: KeyMaker
    block_bytes: int


class StepBudget:
    """A step makes a call for each request, so a sidecar that is slow but misses no deadline could stall them all."""

    def __init__(self) -> None:
        self.left = deadlines.SCHEDULER_STEP

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.left -= time.monotonic() - start
