"""Apply the members' reports, answer who holds which block, and tell the policy of each change.

All of it is hints: a reader asks the peer itself before it trusts an entry. A member is a number that stands for one
stream of one sidecar. When it leaves it is hidden at once, and its records go a few at a time: one pass over the table
serves all members that have left, and then their numbers are free again.

A numpy call costs as much as its work on a few hundred keys. So many members' reports or queries can go as one batch.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.index import Rows
from kvpool.protocol.key_table import KeyTable
from kvpool.protocol.keys import NO_KEYS, Indices, Keys, Mask, distinct
from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.reports import DiskClaim, Hint, OwnerCounts, OwnerMasks, Report
from kvpool_common.policy.base import Policy
from kvpool_metaserver.directory.disk_copies import DiskCopies
from kvpool_metaserver.directory.ownership import MAX_BLOCKS, DirectoryFull, Ownership, without

Scalar = TypeVar("Scalar", bound=np.generic)

_SWEEP_STEP = 1 << 15
_NO_COUNTS: OwnerCounts = np.empty(0, np.uint16)


class RedundancyCounts(NamedTuple):
    blocks: int
    owner_records: int
    by_owners: dict[str, int]

    @property
    def average(self) -> float:
        return self.owner_records / self.blocks if self.blocks else 0.0


class _Batch(NamedTuple):
    """Several members' keys, laid end to end."""

    members: Indices  # of each key
    keys: Keys

    @staticmethod
    def of(members: Sequence[int], parts: Sequence[Keys]) -> "_Batch":
        if not any(lengths := list(map(len, parts))):
            return _NOTHING
        return _Batch(np.array(members).repeat(lengths), np.concatenate(parts))


_NOTHING = _Batch(np.empty(0, np.intp), NO_KEYS)


class Directory:
    """It is also its policy's `DirectoryView`."""

    max_rows = MAX_BLOCKS

    def __init__(self, policy: Policy, *, index_type: type[KeyTable] = KeyTable) -> None:
        self.policy = policy
        self._table = Ownership(index_type)
        self.disks = DiskCopies(self._table, index_type)
        self._joined = self._visible = self._going = 0  # sets of members, as bits
        self._is_joined = np.zeros(MAX_MEMBERS + 1, bool)  # the last entry answers for -1, nobody
        self._last_reports: dict[int, int] = {}
        self._hints: dict[int, list[Hint]] = {}
        self._departed = self._being_swept = 0  # those with records left, and those of them that this pass drops
        self._swept_rows = 0
        self._hooks = policy.directory_hooks(self)

    def join(self) -> int:
        taken = self._joined | self._departed
        member = (~taken & (taken + 1)).bit_length() - 1  # the lowest that is not
        if member == MAX_MEMBERS and self._departed:
            raise DirectoryFull("The directory is still dropping the records of members that left. Try again.")
        if member == MAX_MEMBERS:
            raise DirectoryFull(f"A pool has at most {MAX_MEMBERS} members. Split it.")
        self._table.make_room_for(member)
        self.disks.table.make_room_for(member)
        self._last_reports[member], self._hints[member] = 0, []
        self._joined |= 1 << member
        self._is_joined[member] = True
        self.show(member)
        return member

    def show(self, member: int) -> None:
        self._visible |= 1 << member

    def hide(self, member: int) -> None:
        self._visible &= ~(1 << member)

    def note_going(self, member: int) -> None:
        """It is handing its blocks over. They can still be fetched, but nobody may count on them."""
        self._going |= 1 << member

    def leave(self, member: int) -> None:
        self.hide(member)
        self._joined &= ~(1 << member)
        self._going &= ~(1 << member)
        self._is_joined[member] = False
        del self._last_reports[member], self._hints[member]
        self.disks.leave(member)
        self._departed |= 1 << member

    def sweep(self) -> bool:
        """Drop some records of the members that left. Return whether there is more to do."""
        if not self._departed:
            return False
        if not self._being_swept:
            self._being_swept, self._swept_rows = self._departed, 0
        start, self._swept_rows = self._swept_rows, self._swept_rows + _SWEEP_STEP
        for members, rows in self._table.records(start, self._swept_rows, among=self._being_swept):
            self._remove(members, rows)
        for members, rows in self.disks.table.records(start, self._swept_rows, among=self._being_swept):
            self.disks.table.remove(members, rows)
        if self._swept_rows >= max(self._table.rows_used, self.disks.table.rows_used):
            self._departed &= ~self._being_swept
            self._being_swept = 0
        return bool(self._departed)

    def apply(self, member: int, report: Report) -> OwnerCounts:
        """Return the owner count of each saved key, after the insert."""
        if report.number != self._last_reports[member] + 1:
            raise ValueError(f"Report {report.number} came after {self._last_reports[member]}. Open a new stream.")
        if len(report.saved) > 1 and distinct(report.saved) is not report.saved:
            raise ValueError("A report names a saved block twice.")
        self._last_reports[member] = report.number
        fields = (keys if keys is report.saved or len(keys) < 2 else distinct(keys) for keys in report[1:])
        return self._apply(*(_Batch.of([member], [keys]) for keys in fields))

    def apply_together(self, members: Sequence[int], reports: Sequence[Report]) -> list[OwnerCounts] | None:
        """As `apply`, for one report each of several members.

        Return None, with nothing changed, if their order could matter or one of them could be refused.
        """
        numbers, *fields = zip(*reports, strict=True)
        batches = [_Batch.of(members, field) for field in fields]
        first_words = np.concatenate([batch.keys[:, 0] for batch in batches])
        first_words.sort()
        if np.count_nonzero(first_words[1:] == first_words[:-1]) or len(first_words) > self._table.free_rows:
            return None
        if list(numbers) != [self._last_reports[member] + 1 for member in members]:
            return None
        self._last_reports.update(zip(members, numbers, strict=True))
        return _split(self._apply(*batches), [report.saved for report in reports])

    def owners(self, keys: Keys, *, asker: int | None = None, on_disk: bool = False) -> OwnerMasks:
        """Return the visible owners of each key, less the one who asks."""
        members = self._visible if asker is None else self._visible & ~(1 << asker)
        table = self.disks.table if on_disk else self._table
        return table.masks(table.find(keys), among=members)

    def owners_together(
        self, askers: Sequence[int], queries: Sequence[Keys], *, on_disk: bool = False
    ) -> list[OwnerMasks]:
        """As `owners`, for each asker's query."""
        if len(askers) == 1:
            return [self.owners(queries[0], asker=askers[0], on_disk=on_disk)]
        batch = _Batch.of(askers, queries)
        return _split(without(batch.members, self.owners(batch.keys, on_disk=on_disk)), queries)

    def held_by_those_staying(self, keys: Keys) -> Mask:
        masks = self._table.masks(self._table.find(keys), among=self._staying)
        held: Mask = np.bitwise_or.reduce(masks, axis=1) != 0
        return held

    def claim_for_disk(self, member: int, claim: DiskClaim) -> Mask:
        return self.disks.claim(member, claim, staying=self._staying)

    def take_hints(self, member: int) -> list[Hint]:
        """Hints must be applied in this order."""
        hints, self._hints[member] = self._hints[member], []
        return hints

    def redundancy(self) -> RedundancyCounts:
        blocks = self._table.blocks_by_owners[1:]
        by_owners = {"1": int(blocks[0]), "2": int(blocks[1]), "3": int(blocks[2]), "4+": int(blocks[3:].sum())}
        return RedundancyCounts(int(blocks.sum()), int(blocks @ np.arange(1, len(blocks) + 1)), by_owners)

    def are_joined(self, members: Indices) -> Mask:
        return self._is_joined.take(members)

    def joined_owners(self, rows: Rows) -> OwnerMasks:
        return self._table.masks(rows, among=self._joined)

    def send_hints(self, members: Indices, rows: Rows, *, promote: bool) -> None:
        for member in set(members.tolist()):
            keys = self._table.keys.take(rows[members == member], 0)
            self._hints[member].append(Hint(promote, keys, self._last_reports[member]))

    @property
    def _staying(self) -> int:
        return self._visible & ~self._going

    def _apply(self, removed: _Batch, saved: _Batch, spare: _Batch, retained: _Batch, taken: _Batch) -> OwnerCounts:
        if len(removed.keys):
            self._remove(removed.members, self._table.find(removed.keys))
        counts = self._save(saved) if len(saved.keys) else _NO_COUNTS
        if len(spare.keys):
            self._hooks.on_copied(spare.members, self._table.add(*spare), retained=False)
        if len(retained.keys):
            self._hooks.on_copied(retained.members, self._table.add(*retained), retained=True)
        if len(taken.keys):
            self._hooks.on_taken_over(taken.members, self._table.add(*taken))
        return counts

    def _save(self, saved: _Batch) -> OwnerCounts:
        rows = self._table.add(*saved)
        self._hooks.on_saved(saved.members, rows)
        if self._departed or self._staying != self._joined:
            counts: OwnerCounts = np.bitwise_count(self._table.masks(rows, among=self._staying)).sum(1, dtype=np.uint16)
            return counts
        return self._table.counts(rows)

    def _remove(self, members: Indices, rows: Rows) -> None:
        self._hooks.on_removed(*self._table.remove(members, rows))


def _split(results: NDArray[Scalar], parts: Sequence[Keys]) -> list[NDArray[Scalar]]:
    """Give each part of a batch the results for its own keys."""
    return [results[start:stop] for start, stop in pairwise(accumulate(map(len, parts), initial=0))]
