"""Choose the owner to fetch from.

Each piece costs several round trips, so the owners with the longest unbroken run win. A peer's disk is behind both a
disk and a link, so it is asked only for blocks that have no other owner left.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import leading
from kvpool_common.api.reports import OwnerMasks, members_in


class Run(NamedTuple):
    member: int
    length: int


def first_choices(owners: OwnerMasks, peer_disks: NDArray[np.uint64]) -> OwnerMasks:
    if not peer_disks.any():
        return owners
    quicker = owners & ~peer_disks
    return np.where(quicker.any(1, keepdims=True), quicker, owners)


def longest_runs(owners: OwnerMasks) -> tuple[list[int], int]:
    """Return the members with the longest unbroken run from the first key, in rising order, and its length."""
    throughout = np.bitwise_and.accumulate(owners)
    length = leading(np.bitwise_or.reduce(throughout, axis=1) != 0)
    return members_in(throughout[max(0, length - 1)]), length


def longest_run(owners: OwnerMasks, *, first: int) -> Run | None:
    """Return one of those members, or None if nobody has the first key.

    Ties go to the lowest number from `first` on, and then from 0.
    """
    members, length = longest_runs(owners)
    return Run(members[bisect_left(members, first) % len(members)], length) if members else None


def exclude_owner(owners: OwnerMasks, member: int, *, among: slice = slice(None)) -> None:
    """Note that `member` is no source for the keys `among` these."""
    if member // 64 < owners.shape[1]:
        owners[among, member // 64] &= ~np.uint64(1 << member % 64)
