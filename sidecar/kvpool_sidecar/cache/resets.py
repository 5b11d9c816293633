"""Apply the resets of a pod's engines, so that one engine's reset takes nothing from the others.

vLLM's front end sends a reset to each data parallel rank in turn, and with a port for each rank a caller may reset only
one. An engine that resets forgets the blocks that are in the pool then, and its session hides them from it. They leave
the pool with the reset by which every attached engine has forgotten them, so at once if there is one engine. An engine
that has retired loads no more, and keeps no block here.

A slot's generation rises before each write, so an engine has forgotten the slots whose generations are as at its reset.

Invariant: a reset removes no block that another attached engine may still load.
"""

import numpy as np
from numpy.typing import NDArray

from kvpool_sidecar.cache.block_pool import BlockPool


class EngineResets:
    def __init__(self) -> None:
        self._at_reset: dict[str, NDArray[np.uint64] | None] = {}  # by engine; None if it has forgotten none

    @property
    def engines(self) -> int:
        return len(self._at_reset)

    def attach(self, engine: str) -> None:
        self._at_reset[engine] = None

    def leave_out(self, engine: str) -> None:
        """It has detached or retired."""
        self._at_reset.pop(engine, None)

    def reset(self, engine: str, pool: BlockPool) -> bool:
        """Return whether the pool is empty now."""
        generations = pool.slots.generations
        if engine in self._at_reset:
            self._at_reset[engine] = generations.copy()
        forgotten_by_all = np.ones(len(generations), bool)
        for at_reset in self._at_reset.values():
            if at_reset is None:
                return False
            forgotten_by_all &= at_reset == generations
        if forgotten_by_all.all():
            pool.reset()  # which also voids the open writes
            self._at_reset = dict.fromkeys(self._at_reset)  # no forgotten block is left, so free the copies
            return True
        ready = pool.slots.ready()
        pool.withdraw(ready[forgotten_by_all[ready]])
        return False
