"""Know which of the catalog's blocks the routers have been told of, and order what they are told next. No I/O.

A router drops a block whose parent it does not know, and one of them counts a block's stores against its removals. The
pool keeps no such order: it may get a tail before its head. Such blocks wait until their parent is announced. A block
stays announced if its parent goes, as in the engine's own cache.

Routers keep each medium apart, but know a parent from any. A head that is often used may never reach the disk.

Invariant: a block's stores and removals in a medium alternate, starting with a store. A store's parent is announced.
Invariant: a waiting block is listed under the key of an ancestor that is not announced.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvpool.engine.events.blocks import Medium
from kvpool.engine.events.catalog import Catalog
from kvpool.protocol.index import Rows
from kvpool.protocol.key_table import whole
from kvpool.protocol.keys import Mask

_ABSENT, _DUE, _WAITING, _ANNOUNCED, _LEAVING = range(5)  # the routers know of a block in the last two

# The next state, by the present one.
_IF_HELD = np.array([_DUE, _DUE, _WAITING, _ANNOUNCED, _ANNOUNCED], np.uint8)
_IF_GONE = np.array([_ABSENT, _ABSENT, _ABSENT, _LEAVING, _LEAVING], np.uint8)
_IF_CLEARED = np.array([_ABSENT, _DUE, _WAITING, _DUE, _ABSENT], np.uint8)

_NO_PARENT, _UNKNOWN_PARENT = -2, -1


class Chain(NamedTuple):
    medium: Medium
    parent: int  # a row, or negative
    rows: Rows  # each is the parent of the next


class Ledger:
    """`media` are the first few of `Medium`."""

    def __init__(self, catalog: Catalog, media: list[Medium], *, longest_chain: int) -> None:
        self._catalog, self._media, self._longest_chain = catalog, media, longest_chain
        self._states = np.zeros((len(media), catalog.capacity), np.uint8)
        self._waiting: dict[bytes, list[Rows]] = {}  # in any medium. May still list rows that have gone.
        self._listed = 0  # rows in `_waiting`
        self._noted: list[Rows] = []  # all that may be due or leaving, which saves a pass over a large pool

    def absent(self) -> Mask:
        """Say which rows may be used for other blocks."""
        absent: Mask = self._states.max(axis=0) == _ABSENT
        return absent

    def held(self, medium: Medium) -> Mask:
        held: Mask = (self._states[medium] != _ABSENT) & (self._states[medium] != _LEAVING)
        return held

    def note_held(self, medium: Medium, rows: Rows) -> None:
        self._states[medium, rows] = _IF_HELD[self._states[medium, rows]]
        self._noted.append(rows)

    def note_gone(self, medium: Medium, rows: Rows) -> None:
        self._states[medium, rows] = _IF_GONE[self._states[medium, rows]]
        self._noted.append(rows)

    def note_cleared(self) -> None:
        """The routers have forgotten all blocks."""
        self._states = _IF_CLEARED[self._states]
        self._noted = [np.flatnonzero((self._states == _DUE).any(axis=0))]

    def take_removals(self, medium: Medium) -> Rows:
        rows = self._among(self._noted, medium, _LEAVING)
        self._states[medium, rows] = _ABSENT
        return rows

    def take_stores(self) -> Iterator[Chain]:
        """Each chain counts as announced once it is yielded. The caller may stop early."""
        if self._listed > self._states.size:  # so most of them have gone
            waiting = self._states == _WAITING
            self._noted.append(np.flatnonzero(waiting.any(axis=0)))
            self._states[waiting] = _DUE
            self._waiting, self._listed = {}, 0
        noted, self._noted = self._noted, []
        for medium in self._media:
            due = self._among(noted, medium, _DUE)
            for start in range(0, len(due), self._longest_chain):
                yield from self._announce(self._chains(medium, due[start : start + self._longest_chain]))

    def _announce(self, chains: list[Chain]) -> Iterator[Chain]:
        stack = chains[::-1]
        while stack:
            medium, parent, rows = chain = stack.pop()
            if parent == _NO_PARENT or (parent != _UNKNOWN_PARENT and max(self._states[:, parent]) >= _ANNOUNCED):
                self._states[medium, rows] = _ANNOUNCED
                stack += self._wake_children(rows)[::-1]
                yield chain
            else:
                self._wait(medium, rows)

    def _among(self, listed: list[Rows], medium: Medium, state: int) -> Rows:
        """Return those of the rows that are in this state, each once, in the order of their first use."""
        rows = np.concatenate([np.empty(0, np.intp), *listed])
        rows = rows[self._states[medium, rows] == state]
        _, order = np.unique(self._catalog.first_use[rows], return_index=True)
        ordered: Rows = rows.take(order)
        return ordered

    def _chains(self, medium: Medium, rows: Rows) -> list[Chain]:
        keys = self._catalog.parents[rows]
        parents = np.where(keys.any(axis=1), self._catalog.find(keys), _NO_PARENT)
        is_start = np.concatenate([[True], parents[1:] != rows[:-1]])
        is_start[:: self._longest_chain] = True
        starts = np.flatnonzero(is_start).tolist()
        ends = [*starts[1:], len(rows)]
        return [Chain(medium, int(parents[start]), rows[start:end]) for start, end in zip(starts, ends, strict=True)]

    def _wait(self, medium: Medium, rows: Rows) -> None:
        self._states[medium, rows] = _WAITING
        self._waiting.setdefault(self._catalog.parents[rows[0]].tobytes(), []).append(rows.copy())
        self._listed += len(rows)

    def _wake_children(self, parents: Rows) -> list[Chain]:
        keys = whole(self._catalog.keys)[parents].tolist() if self._waiting else ()
        listed = [rows for key in keys for rows in self._waiting.pop(key, ())]
        if not listed:
            return []
        self._listed -= sum(map(len, listed))
        chains = []
        for medium in self._media:
            if len(rows := self._among(listed, medium, _WAITING)):
                self._states[medium, rows] = _DUE
                chains += self._chains(medium, rows)
        return chains
