"""Describe a job as arrays of sources, destinations and sizes, in the same way for any device. Needs numpy alone.

A job has one copy for each block and layer, in that order, so the pool is read or written front to back.

Invariant: no copy crosses a multiple of `PIECE_BYTES` in the pool. The pool is pinned in those pieces, and CUDA refuses
a copy that is partly in one of them. Plans are cut alike whether the pieces are pinned yet or not.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import Indices

PIECE_BYTES = 8 << 20  # a power of two

Addresses = NDArray[np.int64]


class Plan(NamedTuple):
    """Copy `sizes[i]` bytes from `sources[i]` to `destinations[i]`, in any order. Each array is contiguous."""

    sources: Addresses
    destinations: Addresses
    sizes: NDArray[np.int64]


class Page(NamedTuple):
    """Where one rank's page of one layer goes in a slot."""

    offset: int
    size: int
    saved_here: bool = True  # of the ranks that hold the same bytes, one saves them


@dataclass(frozen=True, slots=True)
class _Copied:
    """The layers of a cache group that are copied in one direction."""

    layers: Indices | slice
    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]  # as one row

    @classmethod
    def of(cls, pages: Sequence[Page], *, saving: bool) -> "_Copied":
        chosen = [at for at, page in enumerate(pages) if page.saved_here or not saving]
        return cls(
            slice(None) if len(chosen) == len(pages) else np.array(chosen, np.intp),  # a slice makes no copy
            np.array([pages[at].offset for at in chosen], np.int64),
            np.array([[pages[at].size for at in chosen]], np.int64),
        )


class GroupAddresses(NamedTuple):
    """The part of a job that is in one cache group."""

    group: int
    on_device: Addresses  # of each page, by layer and block
    in_pool: Addresses  # for each block, the address that its pages' offsets count from


class Planner:
    def __init__(self, groups: Sequence[Sequence[Page]]) -> None:
        self._saved = [_Copied.of(pages, saving=True) for pages in groups]
        self._loaded = [_Copied.of(pages, saving=False) for pages in groups]
        self._largest = max((page.size for pages in groups for page in pages), default=0)

    def save(self, job: Sequence[GroupAddresses]) -> Plan:
        return _cut_at_pieces(_saves(job, self._saved), self._largest)

    def load(self, job: Sequence[GroupAddresses]) -> Plan:
        on_device, in_pool, sizes = _cut_at_pieces(_saves(job, self._loaded), self._largest)
        return Plan(in_pool, on_device, sizes)


def _saves(job: Sequence[GroupAddresses], groups: Sequence[_Copied]) -> Plan:
    """Return one copy for each page, from the device to the pool."""
    plans = []
    for group, on_device, in_pool in job:
        copied = groups[group]
        sources = on_device[copied.layers].T.ravel()
        destinations = (in_pool[:, None] + copied.offsets).ravel()
        plans.append(Plan(sources, destinations, copied.sizes.repeat(len(in_pool), 0).ravel()))
    return functools.reduce(_joined, plans) if plans else Plan(*np.empty((3, 0), np.int64))


def _cut_at_pieces(saves: Plan, largest: int) -> Plan:
    """Shorten the copies that run past the end of a piece, and append what is left of them."""
    sources, destinations, sizes = saves
    room = destinations & (PIECE_BYTES - 1)
    np.subtract(PIECE_BYTES, room, out=room)
    (crossing,) = (sizes > room).nonzero()
    if not len(crossing):
        return saves
    kept = room[crossing]
    rest = Plan(sources[crossing] + kept, destinations[crossing] + kept, sizes[crossing] - kept)
    sizes[crossing] = kept
    return _joined(saves, _cut_at_pieces(rest, largest) if largest > PIECE_BYTES else rest)


def _joined(first: Plan, second: Plan) -> Plan:
    return Plan(*map(np.concatenate, zip(first, second, strict=True)))
