"""What a leaving pool offers to another, and the room that the other has for it.

Times are nanoseconds, on the clock of whichever pool holds the value.
"""

from typing import NamedTuple

import numpy as np

from kvpool.protocol.keys import NO_KEYS, Indices, Keys, Mask
from kvpool_sidecar.cache.recency import Stamps

MAX_OFFER_BLOCKS = 8192
NEVER = 2**62  # later than any time


class Offer(NamedTuple):
    """Blocks, the most recently used first."""

    keys: Keys
    used_at: Stamps
    written_at: Stamps  # when each entered the fleet's pools, or earlier
    retained: Mask

    def part(self, which: Indices | Mask | slice) -> "Offer":
        return Offer(self.keys[which], self.used_at[which], self.written_at[which], self.retained[which])


NO_OFFER = Offer(NO_KEYS, np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, bool))


class Room(NamedTuple):
    """In slots. Spares are counted up to MAX_OFFER_BLOCKS."""

    capacity: int
    free: int
    spares: int
    oldest: int  # when its least recently used block was used; NEVER if it has none that could go
    reset_at: int = 0  # it takes no block that was written before
    has_engine: bool = True

    def fits(self, offer: Offer) -> Mask:
        """Say which blocks it would take, if each were offered alone."""
        after_reset: Mask = offer.written_at > self.reset_at
        return after_reset if self.free or self.spares else after_reset & (offer.used_at > self.oldest)
