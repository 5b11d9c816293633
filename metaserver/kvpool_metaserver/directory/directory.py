"""Who holds which block and, under the `keeper` policy, who keeps it. No I/O and no clock.

All of it is hints: a reader asks the peer itself before it trusts an entry. A member is a number that stands for one
stream of one sidecar. When it leaves it is hidden at once, and its records go a few at a time.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.key_table import KeyTable, reserve_zeros
from kvpool.protocol.keys import Indices, Keys, distinct
from kvpool_common.api.reports import Hint, OwnerCounts, OwnerMasks, Report
from kvpool_common.policy import MAX_MEMBERS, Policy, Role
from kvpool_metaserver.directory.ownership import MAX_BLOCKS, DirectoryFull, Ownership

_SWEEP_STEP = 1 << 15
_NOBODY = MAX_MEMBERS
_NO_COUNTS: OwnerCounts = np.empty(0, np.uint16)


class Redundancy(NamedTuple):
    blocks: int
    owner_records: int
    by_owners: dict[str, int]

    @property
    def average(self) -> float:
        return self.owner_records / self.blocks if self.blocks else 0.0


class Directory:
    def __init__(self, policy: Policy, *, index_type: type[KeyTable] = KeyTable) -> None:
        self.policy = policy
        self._table = Ownership(index_type)
        self._keepers = reserve_zeros(MAX_BLOCKS, np.uint16)  # of a listed row, under `keeper` alone
        self._joined = self._visible = 0  # sets of members, as bits
        self._is_joined = np.zeros(MAX_MEMBERS + 1, bool)
        self._last_reports: dict[int, int] = {}
        self._hints: dict[int, list[Hint]] = {}
        self._leaving: dict[int, int] = {}  # the next row to sweep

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

    def leave(self, member: int) -> None:
        self.hide(member)
        self._joined &= ~(1 << member)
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
            self._add_copies(member, distinct(report.spare), retained=False)
        if len(report.retained):
            self._add_copies(member, distinct(report.retained), retained=True)
        return counts

    def owners(self, keys: Keys, *, asker: int | None = None) -> OwnerMasks:
        """Return the visible owners of each key, less the one who asks."""
        members = self._visible if asker is None else self._visible & ~(1 << asker)
        return self._table.masks(self._table.find(keys), members)

    def take_hints(self, member: int) -> list[Hint]:
        """Hints must be applied in this order."""
        hints, self._hints[member] = self._hints[member], []
        return hints

    def redundancy(self) -> Redundancy:
        blocks = self._table.blocks_by_owners[1:]
        by_owners = {"1": int(blocks[0]), "2": int(blocks[1]), "3": int(blocks[2]), "4+": int(blocks[3:].sum())}
        return Redundancy(int(blocks.sum()), int(blocks @ np.arange(1, len(blocks) + 1)), by_owners)

    def _save(self, member: int, keys: Keys) -> OwnerCounts:
        rows = self._table.add(member, keys)
        if self.policy is Policy.KEEPER:
            earlier = self._keepers_of(rows)
            self._keepers[rows] = member + 1
            for keeper, theirs in _by_member(earlier, rows):
                if keeper != member:
                    self._hint(keeper, theirs, promote=False)
        if self._leaving or self._visible != self._joined:
            counts: OwnerCounts = np.bitwise_count(self._table.masks(rows, self._visible)).sum(1, dtype=np.uint16)
            return counts
        return self._table.counts(rows)

    def _add_copies(self, member: int, keys: Keys, *, retained: bool) -> None:
        rows = self._table.add(member, keys)
        if self.policy is not Policy.KEEPER:
            return
        keepers = self._keepers_of(rows)
        unkept = rows[keepers == _NOBODY]
        self._keepers[unkept] = member + 1
        if retained:
            self._hint(member, rows[(keepers != _NOBODY) & (keepers != member)], promote=False)
        else:
            self._hint(member, unkept, promote=True)

    def _remove(self, member: int, rows: Indices) -> None:
        rows = self._table.remove(member, rows)
        if self.policy is not Policy.KEEPER:
            return
        rows = rows[self._keepers.take(rows) == member + 1]
        self._keepers[rows] = 0
        rows = rows[self._table.counts(rows) > 0]
        if len(rows):
            for heir, theirs in _by_member(_lowest_members(self._table.masks(rows, self._joined)), rows):
                self._keepers[theirs] = heir + 1
                self._hint(heir, theirs, promote=True)

    def _keepers_of(self, rows: Indices) -> Indices:
        keepers = self._keepers.take(rows).astype(np.intp) - 1  # stored plus one, so that untouched memory is nobody
        return np.where(self._is_joined.take(keepers), keepers, _NOBODY)

    def _hint(self, member: int, rows: Indices, *, promote: bool) -> None:
        if len(rows):
            self._hints[member].append(Hint(promote, self._table.keys.take(rows, 0), self._last_reports[member]))


def decode_share(nodes: Iterable[tuple[Role, int]]) -> float:
    """Return the decode nodes' part of the capacity, given the role and capacity of each node of one fingerprint."""
    decode = total = 0
    for role, capacity in nodes:
        total += capacity
        decode += capacity * (role is Role.DECODE)
    return decode / total if total else 0.0


def _by_member(members: Indices, rows: Indices) -> Iterator[tuple[int, Indices]]:
    for member in sorted(set(members.tolist()) - {_NOBODY}):
        yield member, rows[members == member]


def _lowest_members(masks: OwnerMasks) -> Indices:
    bits: NDArray[np.uint8] = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    return np.where(masks.any(1), bits.argmax(1), _NOBODY)
