"""`keeper`: each block has one retained copy in the whole pool, at the pod that saved it last. All others are spares.

The directory remembers each block's keeper. It tells the earlier keeper when another pod saves the block, and names
the lowest remaining owner when the keeper loses it. A keeper that hands a block over hands that role over too. Where
prefill and decode are split, only one side saves a prompt, in proportion to the sides' memory. So a prompt whose chosen
side aborts it is saved nowhere.

Invariant: once all reports and hints have arrived, each resident block has exactly one retained copy.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from kvpool.protocol.index import Rows
from kvpool.protocol.key_table import reserve_zeros
from kvpool.protocol.keys import Indices
from kvpool.protocol.layout import SlotIds
from kvpool_common.api.reports import OwnerMasks
from kvpool_common.api.roles import Role
from kvpool_common.policy.base import DirectoryHooks, DirectoryView, Policy

_NOBODY = -1


class Keeper(Policy):
    name = "keeper"
    sends_hints = True

    def retained_by_save(self, *, chain: SlotIds, new: SlotIds) -> SlotIds:
        return chain

    def directory_hooks(self, directory: DirectoryView) -> DirectoryHooks:
        return _Keepers(directory)

    def decode_share(self, nodes: Iterable[tuple[Role, int]]) -> float:
        decode = total = 0
        for role, capacity in nodes:
            total += capacity
            if role is Role.DECODE:
                decode += capacity
        return decode / total if total else 0.0


class _Keepers(DirectoryHooks):
    def __init__(self, directory: DirectoryView) -> None:
        self._directory = directory
        self._keepers = reserve_zeros(directory.max_rows, np.uint16)  # plus one, so that untouched memory is nobody

    def on_saved(self, member: int, rows: Rows) -> None:
        earlier = self._keepers_of(rows)
        self._keepers[rows] = member + 1
        for keeper, theirs in _by_member(earlier, rows):
            if keeper != member:
                self._directory.send_hint(keeper, theirs, promote=False)

    def on_copied(self, member: int, rows: Rows, *, retained: bool) -> None:
        keepers = self._keepers_of(rows)
        unkept = rows[keepers == _NOBODY]
        self._keepers[unkept] = member + 1
        if retained:
            self._directory.send_hint(member, rows[(keepers != _NOBODY) & (keepers != member)], promote=False)
        else:
            self._directory.send_hint(member, unkept, promote=True)

    def on_taken_over(self, member: int, rows: Rows) -> None:
        self.on_saved(member, rows)

    def on_removed(self, member: int, rows: Rows) -> None:
        rows = rows[self._keepers.take(rows) == member + 1]
        self._keepers[rows] = 0
        owners = self._directory.joined_owners(rows)
        has_heir = owners.any(1)
        if has_heir.any():
            for heir, theirs in _by_member(_lowest_members(owners[has_heir]), rows[has_heir]):
                self._keepers[theirs] = heir + 1
                self._directory.send_hint(heir, theirs, promote=True)

    def _keepers_of(self, rows: Rows) -> Indices:
        """A keeper that has left counts as nobody, even before its records are swept."""
        keepers = self._keepers.take(rows).astype(np.intp) - 1
        return np.where(self._directory.are_joined(keepers), keepers, _NOBODY)


def _by_member(members: Indices, rows: Rows) -> Iterator[tuple[int, Rows]]:
    for member in sorted(set(members.tolist()) - {_NOBODY}):
        yield member, rows[members == member]


def _lowest_members(owners: OwnerMasks) -> Indices:
    lowest: Indices = np.unpackbits(owners.view(np.uint8), axis=1, bitorder="little").argmax(1)
    return lowest
