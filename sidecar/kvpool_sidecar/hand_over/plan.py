"""Choose who takes the next piece of a leaving pool. No I/O and no clock.

Blocks go in the order given, to the cheapest room in the fleet: free slots, then spare copies, then the oldest blocks.
"""

from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np

from kvpool.protocol.keys import Indices, Mask
from kvpool_sidecar.cache.offers import Offer, Room

Taker = TypeVar("Taker", bound=Hashable)

# A piece's slots are leased while it is read, so it leaves most of a pool to that pool's own engine. Small pieces also
# let full pools give up their oldest blocks in turn.
_SHARE_OF_A_POOL = 16
_SMALLEST_PIECE = 32


class Plan(Generic[Taker]):
    """The caller keeps `rooms` up to date, and removes a taker that has failed."""

    def __init__(self, blocks: Offer, rooms: dict[Taker, Room]) -> None:
        self.rooms, self._blocks = rooms, blocks
        self._waiting: Indices = np.arange(len(blocks.keys))

    def next_piece(self, most: int) -> tuple[Taker, Indices] | None:
        """Return a taker and positions among the blocks, which wait until `settle` removes them."""
        while len(self._waiting) and self.rooms:
            window = self._waiting[:most]
            blocks = self._blocks.part(window)
            fits = {taker: room.fits(blocks) for taker, room in self.rooms.items()}
            if willing := [taker for taker in fits if fits[taker][0]]:
                taker = min(willing, key=lambda each: _cost(self.rooms[each]))
                return taker, window[fits[taker]][: _largest_piece(self.rooms[taker])]
            wanted: Mask = np.any(list(fits.values()), axis=0)
            self.settle(window[~wanted])
        return None

    def settle(self, positions: Indices) -> None:
        """These need no further offer. They are in rising order, and near the front."""
        if len(positions):
            end = int(self._waiting.searchsorted(positions[-1], "right"))
            self._waiting[len(positions) : end] = np.setdiff1d(self._waiting[:end], positions, assume_unique=True)
            self._waiting = self._waiting[len(positions) :]


def _cost(room: Room) -> tuple[int, int]:
    if room.free:
        # A pod with no engine yet may turn out to serve another model, so its room is the second choice.
        return 0 if room.has_engine else 1, -room.free
    return (2, -room.spares) if room.spares else (3, room.oldest)


def _largest_piece(room: Room) -> int:
    return min(room.free or room.spares or room.capacity, max(_SMALLEST_PIECE, room.capacity // _SHARE_OF_A_POOL))
