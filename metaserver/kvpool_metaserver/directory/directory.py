"""Apply the members' reports, answer who holds which block, and tell the policy of each change.

All of it is hints: a reader asks the peer itself before it trusts an entry. A member is a number that stands for one
stream of one sidecar. When it leaves it is hidden at once, and its records go a few at a time.
"""

from typing import NamedTuple

import numpy as np

from kvpool.protocol.index import Rows
from kvpool.protocol.key_table import KeyTable
from kvpool.protocol.keys import Indices, Keys, Mask, distinct
from kvpool_common.api.reports import MAX_MEMBERS, Hint, OwnerCounts, OwnerMasks, Report
from kvpool_common.policy.base import Policy
from kvpool_metaserver.directory.ownership import MAX_BLOCKS, DirectoryFull, Ownership

_SWEEP_STEP = 1 << 15
_NO_COUNTS: OwnerCounts = np.empty(0, np.uint16)


class RedundancyCounts(NamedTuple):
    blocks: int
    owner_records: int
    by_owners: dict[str, int]

    @property
    def average(self) -> float:
        return self.owner_records / self.blocks if self.blocks else 0.0


class Directory:
    """It is also its policy's `DirectoryView`."""

    max_rows = MAX_BLOCKS

    def __init__(self, policy: Policy, *, index_type: type[KeyTable] = KeyTable) -> None:
        self.policy = policy
        self._table = Ownership(index_type)
        self._joined = self._visible = self._going = 0  # sets of members, as bits
        self._is_joined = np.zeros(MAX_MEMBERS + 1, bool)  # the last entry answers for -1, nobody
        self._last_reports: dict[int, int] = {}
        self._hints: dict[int, list[Hint]] = {}
        self._leaving: dict[int, int] = {}  # the next row to sweep
        self._hooks = policy.directory_hooks(self)

    def join(self) -> int:
        member = next((m for m in range(MAX_MEMBERS) if m not in self._hints and m not in self._leaving), None)
        if member is None:
            raise DirectoryFull(f"A pool has at most {MAX_MEMBERS} members. Split it.")
        self._table.make_room_for(member)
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
        self._leaving[member] = 0

    def sweep(self) -> bool:
        """Drop some records of a member that left. Return whether there is more to do."""
        if self._leaving:
            member, start = next(iter(self._leaving.items()))
            self._remove(member, self._table.rows_of(member, start, start + _SWEEP_STEP))
            self._leaving[member] += _SWEEP_STEP
            if self._leaving[member] >= self._table.rows_used:
                del self._leaving[member]
        return bool(self._leaving)

    def apply(self, member: int, report: Report) -> OwnerCounts:
        """Return the owner count of each saved key, after the insert."""
        if report.number != self._last_reports[member] + 1:
            raise ValueError(f"Report {report.number} came after {self._last_reports[member]}. Open a new stream.")
        if len(report.saved) > 1 and distinct(report.saved) is not report.saved:
            raise ValueError("A report names a saved block twice.")
        self._last_reports[member] = report.number
        if len(report.removed):
            self._remove(member, self._table.find(distinct(report.removed)))
        counts = self._save(member, report.saved) if len(report.saved) else _NO_COUNTS
        if len(report.spare):
            self._hooks.on_copied(member, self._table.add(member, distinct(report.spare)), retained=False)
        if len(report.retained):
            self._hooks.on_copied(member, self._table.add(member, distinct(report.retained)), retained=True)
        if len(report.taken_over):
            self._hooks.on_taken_over(member, self._table.add(member, distinct(report.taken_over)))
        return counts

    def owners(self, keys: Keys, *, asker: int | None = None) -> OwnerMasks:
        """Return the visible owners of each key, less the one who asks."""
        members = self._visible if asker is None else self._visible & ~(1 << asker)
        return self._table.masks(self._table.find(keys), members)

    def held_by_those_staying(self, keys: Keys) -> Mask:
        held: Mask = np.bitwise_or.reduce(self._table.masks(self._table.find(keys), self._staying), axis=1) != 0
        return held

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
        return self._table.masks(rows, self._joined)

    def send_hint(self, member: int, rows: Rows, *, promote: bool) -> None:
        if len(rows):
            self._hints[member].append(Hint(promote, self._table.keys.take(rows, 0), self._last_reports[member]))

    @property
    def _staying(self) -> int:
        return self._visible & ~self._going

    def _save(self, member: int, keys: Keys) -> OwnerCounts:
        rows = self._table.add(member, keys)
        self._hooks.on_saved(member, rows)
        if self._leaving or self._staying != self._joined:
            counts: OwnerCounts = np.bitwise_count(self._table.masks(rows, self._staying)).sum(1, dtype=np.uint16)
            return counts
        return self._table.counts(rows)

    def _remove(self, member: int, rows: Rows) -> None:
        self._hooks.on_removed(member, self._table.remove(member, rows))
