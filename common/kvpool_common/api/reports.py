"""What a pool tells the directory, and what it hears back."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import NO_KEYS, Keys

# One row per key and one word per 64 members. Bit `m % 64` of word `m // 64` says that member m holds the key.
OwnerMasks = NDArray[np.uint64]
OwnerCounts = NDArray[np.uint16]


class Report(NamedTuple):
    """The fields are applied in this order."""

    number: int
    removed: Keys = NO_KEYS
    saved: Keys = NO_KEYS  # answered with owner counts
    spare: Keys = NO_KEYS  # fetched, or listed as reclaimable on a new stream
    retained: Keys = NO_KEYS  # listed as retained on a new stream
    taken_over: Keys = NO_KEYS  # retained, from a member that is leaving


class Hint(NamedTuple):
    """Move these blocks to the other class, except those that changed after the report numbered `seen`."""

    promote: bool
    keys: Keys
    seen: int
