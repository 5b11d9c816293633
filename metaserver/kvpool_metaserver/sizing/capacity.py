"""The size of the one LRU cache that stands for some members' memory and disks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvpool_common.api.roles import Role
from kvpool_common.api.status import Disk, MemberStatus

_WRITTEN_AHEAD = 0.25  # of memory, whose blocks are thus on a disk too
_FULL = 0.9  # a disk makes room a segment at a time, so it is seldom quite full


class Capacity(NamedTuple):
    """In blocks."""

    memory: int
    disk: int
    idle_disk: int  # empty on one side of a prefill and decode split, while the other side's disks are full

    @property
    def total(self) -> float:
        return distinct_blocks(self.memory, self.disk)


def distinct_blocks(memory: float, disk: float) -> float:
    return max(memory, (1 - _WRITTEN_AHEAD) * memory + disk)


def capacity_of(members: Sequence[MemberStatus]) -> Capacity:
    disks: defaultdict[Role, list[Disk]] = defaultdict(list)
    for member in members:
        disks[member.role].append(member.disk)
    sides = [(sum(disk.blocks for disk in side), sum(disk.capacity_blocks for disk in side)) for side in disks.values()]
    empty = [room - held for held, room in sides if held < _FULL * room]
    is_any_full = any(held >= _FULL * room > 0 for held, room in sides)
    return Capacity(
        memory=sum(member.capacity_blocks for member in members),
        disk=sum(room for _, room in sides),
        idle_disk=sum(empty) if is_any_full else 0,
    )
