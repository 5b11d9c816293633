"""What a pool tells the directory, and what it hears back."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import NO_KEYS, Keys, Mask

# One row per key and one word per 64 members. Bit `m % 64` of word `m // 64` says that member m holds the key.
OwnerMasks = NDArray[np.uint64]
OwnerCounts = NDArray[np.uint16]


def members_in(mask: NDArray[np.uint64]) -> list[int]:
    """In rising order."""
    members: list[int] = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()
    return members


class Report(NamedTuple):
    """The fields are applied in this order."""

    number: int
    removed: Keys = NO_KEYS
    saved: Keys = NO_KEYS  # answered with owner counts
    spare: Keys = NO_KEYS  # fetched, or listed as reclaimable on a new stream
    retained: Keys = NO_KEYS  # listed as retained on a new stream
    taken_over: Keys = NO_KEYS  # retained, from a member that is leaving


class DiskReport(NamedTuple):
    removed: Keys
    added: Keys


class DiskClaim(NamedTuple):
    """Distinct blocks that a pool is about to evict, the first to go first."""

    keys: Keys
    spare: Mask
    keeps_for: float  # how long an unused block lasts on its disk, in seconds. Infinite until that has had to evict.


class Hint(NamedTuple):
    """Move these blocks to the other class, except those that changed after the report numbered `seen`."""

    promote: bool
    keys: Keys
    seen: int
