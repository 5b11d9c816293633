"""The hooks of a reclaim policy. Each takes a batch, does no I/O and reads no clock.

A pool has two classes. It evicts reclaimable blocks (spares) before retained ones, and the least recently used first
within a class. A policy only chooses classes, so a wrong choice costs hits and never serves wrong bytes. The defaults
here move no block: a policy overrides the hooks that it needs.
"""

from collections.abc import Iterable
from typing import ClassVar, Protocol

from kvpool.protocol.index import Rows
from kvpool.protocol.keys import NO_KEYS, Indices, Keys, Mask
from kvpool.protocol.layout import SlotIds
from kvpool_common.api.reports import OwnerCounts, OwnerMasks
from kvpool_common.api.roles import Role


class DirectoryView(Protocol):
    """What a policy may see of the directory, which has a row for each block and a number for each member."""

    @property
    def max_rows(self) -> int: ...

    def are_joined(self, members: Indices) -> Mask:
        """The number -1 stands for nobody."""

    def joined_owners(self, rows: Rows) -> OwnerMasks: ...

    def send_hints(self, members: Indices, rows: Rows, *, promote: bool) -> None:
        """Ask each member to make the block beside it retained, or else reclaimable."""


class DirectoryHooks:
    """The directory's half of a policy. Each hook is called once the directory has recorded the change.

    A call may be about many members: `members` has one for each of the distinct `rows`.
    """

    def on_saved(self, members: Indices, rows: Rows) -> None:
        """The members' engines have saved these blocks."""

    def on_copied(self, members: Indices, rows: Rows, *, retained: bool) -> None:
        """The members have fetched these blocks, or list them on a new stream."""

    def on_taken_over(self, members: Indices, rows: Rows) -> None:
        """A leaving member has handed them these blocks, which were retained there and are so here."""

    def on_removed(self, members: Indices, rows: Rows) -> None:
        """The members have lost these blocks, or have left."""


class Policy:
    """One object serves all pools, so a policy keeps its state in its `DirectoryHooks`."""

    name: ClassVar[str]
    has_spares: ClassVar[bool] = True  # if so, a fetched block enters as one; if not, every block is retained
    sends_hints: ClassVar[bool] = False  # a pool follows the directory's hints only if its own policy sends them

    def retained_by_save(self, *, chain: SlotIds, new: SlotIds) -> SlotIds:
        """Return the blocks that a save makes retained and reports as saved: all of `new`, and any others of `chain`.

        `chain` has every block that the save names, and `new` those of them that it has written.
        """
        return new

    def spares_after_sending(self, sent: Keys) -> Keys:
        """Return the blocks that become spares once a decode engine has pulled `sent`."""
        return NO_KEYS

    def spares_by_owner_count(self, saved: Keys, counts: OwnerCounts, threshold: int) -> Keys:
        """Return the blocks that become spares once the directory has said how many pods hold each of `saved`."""
        return NO_KEYS

    def directory_hooks(self, directory: DirectoryView) -> DirectoryHooks:
        return DirectoryHooks()

    def decode_share(self, nodes: Iterable[tuple[Role, int]]) -> float | None:
        """Return the part of the prompts that the decode side saves, or None if both sides save all.

        `nodes` has the role and capacity of each pod of one fingerprint. Engines apply it in `kvpool.engine.side_rule`.
        """
        return None
