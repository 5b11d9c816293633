"""Which members have a block on their disks, and who writes one that memory is about to drop. No I/O and no clock.

A block is written once in the pool. A member *claims* it first, and is listed from then on. If a disk has it already,
that copy is refreshed instead.

A member may *pass*, and leave the write to another that has the block in memory. By default a spare passes and a
retained copy does not. But where the other's disk keeps blocks far longer or shorter, the longer one writes. Or else,
with prefill and decode split, one side's disks would do all the work. Nobody leaves a block to an owner that has
passed on it, so the last to ask always writes.

The policies and the counts of owners are about memory alone, so these copies have a table of their own.
"""

import math

import numpy as np

from kvpool.protocol.key_table import KeyTable
from kvpool.protocol.keys import Keys, Mask, distinct
from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.reports import DiskClaim, DiskReport, members_in
from kvpool_metaserver.directory.ownership import Ownership

_FAR_LONGER = 1.25
_MOST_REFRESHES = 1 << 16  # keys that wait for one member


class DiskCopies:
    def __init__(self, memory: Ownership, index_type: type[KeyTable]) -> None:
        self.table, self._memory = Ownership(index_type), memory
        self._can_write = np.zeros(MAX_MEMBERS, bool)
        self._keeps_for = np.full(MAX_MEMBERS, math.inf)
        self._refreshes: dict[int, tuple[list[Keys], int]] = {}  # with how many keys they have

    @property
    def exist(self) -> bool:
        return self.table.rows_used > 1

    def note_can_write(self, member: int, can_write: bool) -> None:
        self._can_write[member] = can_write

    def leave(self, member: int) -> None:
        self._can_write[member], self._keeps_for[member] = False, math.inf
        self._refreshes.pop(member, None)

    def apply(self, member: int, report: DiskReport) -> None:
        removed, added = distinct(report.removed), distinct(report.added)
        self.table.remove(np.full(len(removed), member), self.table.find(removed))
        self.table.add(np.full(len(added), member), added)

    def claim(self, member: int, claim: DiskClaim, *, staying: int) -> Mask:
        """Say which of the keys the member is to write."""
        keys, others = claim.keys, staying & ~(1 << member)
        self._keeps_for[member] = claim.keeps_for
        passes = self._pass(member, claim, others) if staying >> member & 1 else np.zeros(len(keys), bool)
        holders = self.table.masks(self.table.find(keys), among=others)
        holders[passes] = 0
        for holder in members_in(np.bitwise_or.reduce(holders)):
            self._ask_to_refresh(holder, keys[holders[:, holder // 64] >> np.uint64(holder % 64) & 1 != 0])
        granted: Mask = ~passes & ~holders.any(1)
        self.table.add(np.full(np.count_nonzero(granted), member), keys[granted])
        return granted

    def take_refreshes(self, member: int) -> list[Keys]:
        """Each is in the order of a chain: the last to be evicted comes first."""
        return self._refreshes.pop(member, ([], 0))[0]

    def _pass(self, member: int, claim: DiskClaim, others: int) -> Mask:
        rows, own = self._memory.find(claim.keys), claim.keeps_for if self._can_write[member] else 0.0

        def has_owner_among(members: Mask) -> Mask:
            bits = int.from_bytes(np.packbits(members & self._can_write, bitorder="little").tobytes(), "little")
            return np.asarray(self._memory.masks(rows, among=bits & others, unless_passed=True).any(1))

        passes = has_owner_among(self._keeps_for > own * _FAR_LONGER)
        passes |= claim.spare & has_owner_among(self._keeps_for * _FAR_LONGER >= own)
        self._memory.note_passed(member, rows[passes])
        return passes

    def _ask_to_refresh(self, member: int, keys: Keys) -> None:
        batches, count = self._refreshes.get(member, ([], 0))
        if count + len(keys) <= _MOST_REFRESHES:
            self._refreshes[member] = [*batches, keys[::-1].copy()], count + len(keys)
