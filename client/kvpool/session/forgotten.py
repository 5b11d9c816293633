"""The blocks that an engine's reset has left in the pool for the other engines of its pod.

A slot's generation rises before each write. So a block is older than the reset if its slot still has the generation
that it had then. The slot table outlives the sidecar's daemon, and so this holds through a restart.

Invariant: a block whose write began before the reset counts as forgotten for as long as it is in the pool.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import Mask
from kvpool.protocol.layout import SlotIds
from kvpool.session.mapping import Grant, Mapping


class Forgotten(NamedTuple):
    pool_id: int
    generations: NDArray[np.uint64]  # of all slots, at the reset

    @classmethod
    def all_in(cls, mapping: Mapping | None) -> "Forgotten | None":
        now = mapping and mapping.table()
        return cls(now[0], now[1].generations.copy()) if now else None

    def among(self, slots: SlotIds, mapping: Mapping | None) -> Mask:
        """`slots` are what the index has found: a hint, with -1 for a key that is absent."""
        now = mapping and mapping.table()
        if not now or now[0] != self.pool_id:
            return np.zeros(len(slots), bool)
        generations = now[1].generations.take(slots, mode="clip")
        unchanged: Mask = generations == self.generations.take(slots, mode="clip")
        return unchanged & (slots >= 0)

    def any_in(self, grant: Grant) -> bool:
        return grant.pool_id == self.pool_id and bool((self.generations[grant.slots] == grant.generations).any())
