"""Choose the owner to fetch from.

Each piece costs several round trips, so the owner with the longest unbroken run wins. Ties are spread over the owners.
"""

from typing import NamedTuple

import numpy as np

from kvpool.protocol.keys import leading
from kvpool_common.api.reports import OwnerMasks


class Run(NamedTuple):
    member: int
    length: int


def longest_run(owners: OwnerMasks, *, first: int) -> Run | None:
    """Return the member with the longest unbroken run from the first key, or None if nobody has that key.

    Ties go to the lowest number from `first` on, and then from 0.
    """
    throughout = np.bitwise_and.accumulate(owners)
    length = leading(np.bitwise_or.reduce(throughout, axis=1) != 0)
    if not length:
        return None
    tied = int.from_bytes(throughout[length - 1].tobytes(), "little")
    tied = (tied >> first << first) or tied
    return Run((tied & -tied).bit_length() - 1, length)


def exclude_owner(owners: OwnerMasks, member: int, *, among: slice = slice(None)) -> None:
    """Note that `member` is no source for the keys `among` these."""
    if member // 64 < owners.shape[1]:
        owners[among, member // 64] &= ~np.uint64(1 << member % 64)
