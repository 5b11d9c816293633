"""The scheduler's handle on the pool, and the time that one step may spend on it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvpool.engine.scheduler.loras import LoraBlocks
from kvpool.protocol import deadlines
from kvpool.protocol.keys import KeyMaker
from kvpool.session.session import Session

Clock = Callable[[], float]  # in seconds, and never going back


class PoolHandle(NamedTuple):
    session: Session
    maker: KeyMaker
    block_bytes: int

    def for_lora(self, blocks: LoraBlocks | None) -> "PoolHandle":
        """Return a handle whose keys include the content of the adapter, if there is one."""
        if blocks is None:
            return self
        assert blocks.content is not None
        return self._replace(maker=_maker_within(self.maker, blocks.content))


_maker_within = functools.lru_cache(maxsize=1024)(KeyMaker.within)


class StepBudget:
    """A step makes a call for each request, so a sidecar that is slow but misses no deadline could stall them all."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._seconds_left = deadlines.SCHEDULER_STEP

    @property
    def is_spent(self) -> bool:
        return self._seconds_left <= 0

    def renew(self) -> None:
        self._seconds_left = deadlines.SCHEDULER_STEP

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = self._clock()
        yield
        self._seconds_left -= self._clock() - start
