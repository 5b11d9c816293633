"""List a leaving pool's blocks in the order in which they are worth saving.

A hand-over changes the pool that it reads: a lease refreshes a block, and the policy demotes one that another pod has
taken. So each block keeps the class and the age that it had when it was first listed. A leaving pool takes no block in,
so a slot never changes its key.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import MAX_KEYS, Keys
from kvpool.protocol.layout import Bytes
from kvpool_sidecar.cache.offers import Offer
from kvpool_sidecar.cache.recency import Stamps
from kvpool_sidecar.cache.slots import RETAINED


class Snapshot(NamedTuple):
    """A pool's columns, with a row for each slot. `keys` and `written_at` no longer change, and so are not copies."""

    now: int
    keys: Keys
    states: Bytes
    stamps: Stamps
    written_at: Stamps
    parents: NDArray[np.int32]  # the slot before it in its prefix, plus one; 0 if none is known


class Inventory:
    def __init__(self) -> None:
        self._earlier: tuple[Bytes, Stamps] | None = None

    def list(self, snapshot: Snapshot, *, reset_at: int) -> Offer:
        """The most recently used block comes first, and a prefix's head before its tail."""
        states, stamps = snapshot.states, snapshot.stamps
        ready = states >= RETAINED
        stamps[stamps == 0] = snapshot.now  # leased, and so in use
        if self._earlier:
            earlier_states, earlier_stamps = self._earlier
            known = ready & (earlier_states >= RETAINED)
            np.copyto(states, earlier_states, where=known)
            np.copyto(stamps, earlier_stamps, where=known)
        self._earlier = states, stamps
        used_at = _with_heads_first(stamps, np.where(ready, snapshot.parents - 1, -1))
        slots = np.flatnonzero(ready & (snapshot.written_at > reset_at))
        slots = slots[np.argsort(-used_at[slots], kind="stable")]
        return Offer(snapshot.keys[slots], used_at[slots], snapshot.written_at[slots], states[slots] == RETAINED)


def _with_heads_first(stamps: Stamps, ancestors: NDArray[np.int32]) -> Stamps:
    """Make each block more recent than all that follow it in a prefix.

    Mostly it is already. But a tail is refreshed alone when a peer reads it as a later piece, or its class changes.
    Each round reaches twice as far up the prefix. The rounds are counted, since stale links may form a circle.
    """
    stamps = stamps.copy()
    for power in range(MAX_KEYS.bit_length()):
        children = np.flatnonzero(ancestors >= 0)
        above, least = ancestors[children], stamps[children] + (1 << power)
        if (stamps[above] >= least).all():
            break
        np.maximum.at(stamps, above, least)
        ancestors[children] = ancestors[above]
    return stamps
