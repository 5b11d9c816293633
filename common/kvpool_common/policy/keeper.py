"""`keeper`: each block has one retained copy in the whole pool, at the pod that saved it last. All others are spares.

The directory remembers each block's keeper. It tells the earlier keeper when another pod saves the block, and names
the lowest remaining owner when the keeper loses it. A keeper that hands a block over hands that role over too. Where
prefill and decode are split, only one side saves a prompt, in proportion to the sides' memory. So a prompt whose chosen
side aborts it is saved nowhere.

Invariant: once all reports and hints have arrived, each resident block has exactly one retained copy. The exception
is a pod whose peers are too slow for its engine: it keeps its own copies too.
"""

from collections.abc import Iterable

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

    def on_saved(self, members: Indices, rows: Rows) -> None:
        earlier = self._keepers_of(rows)
        self._keepers[rows] = members + 1
        replaced = (earlier != _NOBODY) & (earlier != members)
        self._directory.send_hints(earlier[replaced], rows[replaced], promote=False)

    def on_copied(self, members: Indices, rows: Rows, *, retained: bool) -> None:
        keepers = self._keepers_of(rows)
        unkept = keepers == _NOBODY
        self._keepers[rows[unkept]] = members[unkept] + 1
        misfiled = ~unkept & (keepers != members) if retained else unkept
        self._directory.send_hints(members[misfiled], rows[misfiled], promote=not retained)

    def on_taken_over(self, members: Indices, rows: Rows) -> None:
        self.on_saved(members, rows)

    def on_removed(self, members: Indices, rows: Rows) -> None:
        rows = rows[self._keepers.take(rows) == members + 1]
        self._keepers[rows] = 0
        owners = self._directory.joined_owners(rows)
        has_heir = owners.any(1)
        if has_heir.any():
            heirs, rows = _lowest_members(owners[has_heir]), rows[has_heir]
            self._keepers[rows] = heirs + 1
            self._directory.send_hints(heirs, rows, promote=True)

    def _keepers_of(self, rows: Rows) -> Indices:
        """A keeper that has left counts as nobody, even before its records are swept."""
        keepers = self._keepers.take(rows).astype(np.intp) - 1
        return np.where(self._directory.are_joined(keepers), keepers, _NOBODY)


def _lowest_members(owners: OwnerMasks) -> Indices:
    lowest: Indices = np.unpackbits(owners.view(np.uint8), axis=1, bitorder="little").argmax(1)
    return lowest
