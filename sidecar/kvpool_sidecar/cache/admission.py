"""Choose the room for blocks that a leaving pool offers: free slots, then spare copies, then older blocks.

A block that was itself taken over is a last copy, whatever its class. So it gives way only to a newer one, or a
hand-over would evict its own first pieces to make room for its last.
"""

from collections.abc import Callable

import numpy as np

from kvpool.protocol.keys import Mask
from kvpool.protocol.layout import SlotIds
from kvpool_sidecar.cache.offers import MAX_OFFER_BLOCKS, NEVER, Offer, Room
from kvpool_sidecar.cache.slots import NO_SLOTS, RECLAIMABLE, RETAINED, Slots


class Admission:
    def __init__(self, slots: Slots, *, were_taken_over: Callable[[SlotIds], Mask]) -> None:
        self._slots, self._were_taken_over = slots, were_taken_over

    def room(self) -> Room:
        oldest = int(self._slots.stamps.take(self._oldest(1)).min(initial=NEVER))
        return Room(self._slots.capacity, self._slots.free_count, len(self._spares(MAX_OFFER_BLOCKS)), oldest)

    def victims(self, offer: Offer) -> SlotIds:
        """Return the slots to free, for as many of the leading blocks as are worth it."""
        lacking = len(offer.keys) - self._slots.free_count
        if lacking <= 0:
            return NO_SLOTS
        spares = self._spares(lacking)
        if len(spares) == lacking:
            return spares
        oldest = self._oldest(lacking)
        oldest = oldest[~np.isin(oldest, spares)][: lacking - len(spares)]
        rivals = offer.used_at[len(spares) - lacking :][: len(oldest)]
        return np.concatenate([spares, oldest[self._slots.stamps.take(oldest) < rivals]])

    def _spares(self, count: int) -> SlotIds:
        return self._slots.oldest(RECLAIMABLE, count, where=lambda slots: ~self._were_taken_over(slots))

    def _oldest(self, count: int) -> SlotIds:
        slots = np.concatenate([self._slots.oldest(block_class, count) for block_class in (RECLAIMABLE, RETAINED)])
        return slots[self._slots.stamps.take(slots).argsort()[:count]]
