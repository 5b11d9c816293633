"""Keep what lookups found at peers, so that the fetch that follows one need not ask the directory again.

An answer is a hint in any case, so one that is a moment old can cost a miss, and never wrong bytes.
"""

import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol import deadlines
from kvpool.protocol.keys import Keys
from kvpool_common.api.reports import OwnerMasks
from kvpool_sidecar.fetch.source import Locations

_MOST_LOOKUPS = 64


@dataclass(eq=False)
class _Lookup:
    at: float
    halves: NDArray[np.uint64]  # the first half of each key, which is enough for a hint
    locations: Locations


class RecentLookups:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lookups: deque[_Lookup] = deque(maxlen=_MOST_LOOKUPS)

    def add(self, keys: Keys, locations: Locations, *, now: float) -> None:
        with self._lock:
            self._lookups.append(_Lookup(now, keys[:, 0], locations))

    def find(self, keys: Keys, *, now: float) -> tuple[Locations, OwnerMasks] | None:
        """Return the latest lookup that found an owner for each of the keys, and its rows for them."""
        self.expire(now)
        with self._lock:
            lookups = list(self._lookups)
        for lookup in reversed(lookups):
            halves, locations = lookup.halves, lookup.locations
            if keys[0, 0] in halves:
                order = halves.argsort()
                rows = order.take(halves.searchsorted(keys[:, 0], sorter=order), mode="clip")
                masks = locations.masks[rows]
                if np.array_equal(halves[rows], keys[:, 0]) and masks.any(1).all():
                    return locations, masks
        return None

    def discard(self, locations: Locations) -> None:
        """Its owners have not supplied all that it lists."""
        with self._lock:
            for lookup in [each for each in self._lookups if each.locations is locations]:
                self._lookups.remove(lookup)

    def expire(self, now: float) -> None:
        with self._lock:
            while self._lookups and now - self._lookups[0].at >= deadlines.LOCATE:
                self._lookups.popleft()
