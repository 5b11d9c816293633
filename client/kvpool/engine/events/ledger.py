"""Know which of the catalog's blocks the routers have been told of, and order what they are told next. No I/O.

A router drops a block whose parent it does not know, and one of them counts a block's stores against its removals. The
pool keeps no such order: it may get a tail before its head. Such blocks wait until their parent is announced. A block
stays announced if its parent goes, as in the engine's own cache.

Invariant: a block's stores and removals alternate, starting with a store, and a store's parent is announced.
Invariant: a waiting block is listed under the key of an ancestor that is not announced.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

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
    parent: int  # a row, or negative
    rows: Rows  # each is the parent of the next


class Ledger:
    def __init__(self, catalog: Catalog, *, longest_chain: int) -> None:
        self._catalog, self._longest_chain = catalog, longest_chain
        self._states = np.zeros(catalog.capacity, np.uint8)
        self._waiting: dict[bytes, list[Rows]] = {}  # may still list rows that have gone
        self._listed = 0  # rows in `_waiting`
        self._noted: list[Rows] = []  # all that may be due or leaving, which saves a pass over a large pool

    def absent(self) -> Mask:
        """Say which rows may be used for other blocks."""
        absent: Mask = self._states == _ABSENT
        return absent

    def note_held(self, rows: Rows) -> None:
        self._states[rows] = _IF_HELD[self._states[rows]]
        self._noted.append(rows)

    def note_gone(self, rows: Rows) -> None:
        self._states[rows] = _IF_GONE[self._states[rows]]
        self._noted.append(rows)

    def note_cleared(self) -> None:
        """The routers have forgotten all blocks."""
        self._states = _IF_CLEARED[self._states]
        self._noted = [np.flatnonzero(self._states == _DUE)]

    def take_removals(self) -> Rows:
        rows = self._among(self._noted, _LEAVING)
        self._states[rows] = _ABSENT
        return rows

    def take_stores(self) -> Iterator[Chain]:
        """Each chain counts as announced once it is yielded. The caller may stop early."""
        if self._listed > self._catalog.capacity:  # so most of them have gone
            self._noted.append(waiting := np.flatnonzero(self._states == _WAITING))
            self._states[waiting] = _DUE
            self._waiting, self._listed = {}, 0
        due, self._noted = self._among(self._noted, _DUE), []
        for start in range(0, len(due), self._longest_chain):
            chains = self._chains(due[start : start + self._longest_chain])[::-1]
            while chains:
                parent, rows = chain = chains.pop()
                if parent == _NO_PARENT or (parent != _UNKNOWN_PARENT and self._states[parent] >= _ANNOUNCED):
                    self._states[rows] = _ANNOUNCED
                    chains += self._wake_children(rows)[::-1]
                    yield chain
                else:
                    self._wait(rows)

    def _among(self, listed: list[Rows], state: int) -> Rows:
        """Return those of the rows that are in this state, each once, in the order of their first use."""
        rows = np.concatenate([np.empty(0, np.intp), *listed])
        rows = rows[self._states[rows] == state]
        _, order = np.unique(self._catalog.first_use[rows], return_index=True)
        ordered: Rows = rows.take(order)
        return ordered

    def _chains(self, rows: Rows) -> list[Chain]:
        keys = self._catalog.parents[rows]
        parents = np.where(keys.any(axis=1), self._catalog.find(keys), _NO_PARENT)
        is_start = np.concatenate([[True], parents[1:] != rows[:-1]])
        is_start[:: self._longest_chain] = True
        starts = np.flatnonzero(is_start).tolist()
        ends = [*starts[1:], len(rows)]
        return [Chain(int(parents[start]), rows[start:end]) for start, end in zip(starts, ends, strict=True)]

    def _wait(self, rows: Rows) -> None:
        self._states[rows] = _WAITING
        self._waiting.setdefault(self._catalog.parents[rows[0]].tobytes(), []).append(rows.copy())
        self._listed += len(rows)

    def _wake_children(self, parents: Rows) -> list[Chain]:
        keys = whole(self._catalog.keys)[parents].tolist() if self._waiting else ()
        listed = [rows for key in keys for rows in self._waiting.pop(key, ())]
        if not listed:
            return []
        self._listed -= sum(map(len, listed))
        rows = self._among(listed, _WAITING)
        self._states[rows] = _DUE
        return self._chains(rows) if len(rows) else []
