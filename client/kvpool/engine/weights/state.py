"""Whether a rank computes with the weights that the fingerprint names.

The data parallel ranks of a mixture of experts each hold a part of the experts, and send their tokens to one another.
So new weights in one rank change the blocks of all, though a call may reach just that rank, and its checksums cover
just its part. Such ranks keep a count in the store of their process group, which reaches across pods. It is no
collective, so a rank that lacks kvpool holds up no other.

Invariant: a rank is counted before it computes with other weights, so before any block that they have touched is saved.
"""

from contextlib import suppress
from typing import Protocol

_KEY = "kvpool/weights"
_IN_DOUBT, _CHANGED = 1, 1 << 32  # what a rank adds to the count


class Store(Protocol):
    def add(self, key: str, amount: int, /) -> int: ...


class WeightState:
    def __init__(self, store: Store | None = None) -> None:
        """`store` is that of the ranks which share the experts, if there are such."""
        self.changed = False  # for good
        self.in_doubt = False  # from a sleep that discards the weights until they are shown to be the same
        self._store = store

    def note_change(self) -> None:
        """Call this before the weights change."""
        if not self.changed:
            self.changed = True
            self._announce(_CHANGED)

    def begin_doubt(self) -> None:
        self.in_doubt = True
        self._announce(_IN_DOUBT)

    def end_doubt(self) -> None:
        self.in_doubt = False
        self._announce(-_IN_DOUBT)

    def forbids_copies(self) -> bool:
        """For the threads that copy, since it may ask the store. Raises if that is gone."""
        if self.changed or self.in_doubt:
            return True
        count = self._store.add(_KEY, 0) if self._store else 0
        if count >= _CHANGED:
            self.changed = True
        return count > 0

    def _announce(self, amount: int) -> None:
        if self._store:
            with suppress(RuntimeError):  # the store is gone, so the other ranks' copies fail as they ask it
                self._store.add(_KEY, amount)
