"""The size of the one LRU cache that stands for some members' memory and disks.

It is less than their sum, since some of the blocks in memory are on a disk too: those that are written ahead of their
eviction, and those that came from a disk. The share of the latter depends on the traffic, and on the size itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvpool_common.api.status import MemberStatus
from kvpool_metaserver.sizing.tally import Floats, Tally, hits

_WRITTEN_AHEAD = 0.25  # of memory
_SHARES = np.linspace(0, 1, 17)


class Capacity(NamedTuple):
    """In blocks."""

    memory: int
    disk: int

    @property
    def total(self) -> int:
        return self.memory + self.disk


def distinct_blocks(tallies: Sequence[Tally], memory: Floats, disk: Floats) -> Floats:
    """For each pair of sizes, find the share of memory that has come from a disk, and return the size with that."""
    if not disk.any():
        return memory

    def size(from_disk: Floats) -> Floats:
        return np.maximum(memory, disk + (1 - _WRITTEN_AHEAD) * (1 - from_disk) * memory)

    # Blocks enter memory when it misses. The share of those that a disk has falls as the share assumed rises.
    sizes = size(_SHARES[:, np.newaxis])
    in_all, in_memory = hits(tallies, sizes.ravel()).reshape(sizes.shape), hits(tallies, memory)
    entering = np.maximum(1, sum(tally.asked for tally in tallies) - in_memory)
    excess = _SHARES - ((in_all - in_memory) / entering).T
    return size(np.array([np.interp(0, each, _SHARES) for each in excess]))


def capacity_of(members: Sequence[MemberStatus]) -> Capacity:
    return Capacity(
        memory=sum(member.capacity_blocks for member in members),
        disk=sum(member.disk.capacity_blocks for member in members),
    )
