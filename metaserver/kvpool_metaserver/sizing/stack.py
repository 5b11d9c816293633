"""An LRU stack of sampled blocks, which takes a batch of uses at a time.

An entry sampled at level L stands for 2^L blocks. The stack is sampled ever more thinly towards its bottom, with as
many entries for each doubling of depth. So it is equally exact at every size, and remembers far more than it holds.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import Indices, Mask
from kvpool_common.api.uses import Hashes, is_sampled

Counts = NDArray[np.int64]

EXACT_DEPTH = 1 << 15  # in blocks. Each doubling from here has half as many entries.
MAX_ENTRIES = 1 << 18  # so 14 doublings, to 537 million blocks

_POSITION_BITS = np.uint64(20)  # for the entries and a batch together. The other 44 bits tell hashes apart.
_POSITIONS = (np.uint64(1) << _POSITION_BITS) - np.uint64(1)


class Stack(NamedTuple):
    hashes: Hashes  # least recently used first
    levels: NDArray[np.uint8]


EMPTY = Stack(np.empty(0, np.uint64), np.empty(0, np.uint8))


class Reuses(NamedTuple):
    """The uses of a batch whose block was in the stack."""

    positions: Indices
    depths: Counts  # the blocks above it, as its call began
    weights: Counts  # the uses that it stands for


def use(stack: Stack, hashes: Hashes, *, stores: Mask, call_starts: Counts, level: int) -> tuple[Reuses, Stack]:
    """Move each block to the top in turn. One that is not in the stack enters only by a use that `stores` it.

    `call_starts` has, for each use, the position of its call's first.
    """
    stack = _thinned(stack, np.full(len(stack.levels), level, np.uint8)) if level else stack
    old = len(stack.hashes)
    hashes = np.concatenate([stack.hashes, hashes])
    levels = np.concatenate([stack.levels, np.full(len(stores), level, np.uint8)])
    previous, enters = _link(hashes, np.concatenate([np.ones(old, bool), stores]))
    weights = enters.astype(np.int64) << levels
    positions = (previous[old:] >= 0).nonzero()[0]
    earlier = previous[old + positions]

    # Between a block's two uses, count all uses, less those whose own block was used again.
    weight_before = np.concatenate([[0], weights.cumsum()])
    between = weight_before[old + call_starts[positions]] - weight_before[earlier + 1]
    reuses = Reuses(positions, between - _weight_of_greater_before(earlier, weights[earlier]), weights[earlier])

    enters[earlier] = False
    return reuses, _graded(Stack(hashes[enters], levels[enters]))


def _link(hashes: Hashes, stores: Mask) -> tuple[NDArray[np.int32], Mask]:
    """For each use, return the position of its block's previous one or -1, and whether the block is stored by then."""
    assert len(hashes) <= _POSITIONS
    packed = hashes & ~_POSITIONS | np.arange(len(hashes), dtype=np.uint64)
    packed.sort()  # many times faster than a stable argsort
    order = (packed & _POSITIONS).view(np.int64)
    packed >>= _POSITION_BITS
    is_first = np.ones(len(hashes), bool)
    is_first[1:] = packed[1:] != packed[:-1]
    stores = stores[order]
    changes = (is_first | stores).nonzero()[0]
    is_stored = stores[changes].repeat(np.diff(changes, append=len(hashes)))
    follows = (is_stored[:-1] & ~is_first[1:]).nonzero()[0]
    previous, enters = np.full(len(hashes), -1, np.int32), np.ones(len(hashes), bool)
    previous[order[follows + 1]] = order[follows]
    enters[order[~is_stored]] = False
    return previous, enters


def _weight_of_greater_before(values: NDArray[np.int32], weights: Counts) -> Counts:
    """For each of the distinct values, sum the weights of the greater ones that come before it."""
    # A prompt's blocks make a run of consecutive values, which all have the same sum.
    runs = (np.diff(values, prepend=-2) != 1).nonzero()[0]
    weights, sums = np.add.reduceat(weights, runs), np.zeros(len(runs), np.int64)
    # Halve the runs again and again. Each part stays in falling order, so a running sum over its first half serves all
    # of its second.
    order = np.argsort(-values[runs])
    for bit in reversed(range(len(runs).bit_length())):
        is_later = (order >> bit & 1).astype(bool)
        passed = np.concatenate([[0], np.where(is_later, 0, weights[order]).cumsum()])
        parts = np.diff(order >> bit + 1, prepend=-1).nonzero()[0]
        sums[order] += is_later * (passed[1:] - passed[parts].repeat(np.diff(parts, append=len(order))))
        order = np.concatenate([order[~is_later], order[is_later]])
    return sums.repeat(np.diff(runs, append=len(values)))


def _graded(stack: Stack) -> Stack:
    if len(stack.hashes) <= EXACT_DEPTH:
        return stack
    depths = (np.int64(1) << stack.levels[::-1]).cumsum()
    doublings = (int(depths[-1]) // EXACT_DEPTH).bit_length()
    entries = np.diff(depths.searchsorted(EXACT_DEPTH << np.arange(doublings + 1), "right"), prepend=0)
    hashes, levels = _thinned(stack, np.arange(doublings + 1, dtype=np.uint8).repeat(entries)[::-1])
    return Stack(hashes[-MAX_ENTRIES:], levels[-MAX_ENTRIES:])


def _thinned(stack: Stack, levels: NDArray[np.uint8]) -> Stack:
    """Raise each entry to at least its level in `levels`."""
    rising = (levels > stack.levels).nonzero()[0]
    kept = np.ones(len(levels), bool)
    kept[rising] = is_sampled(stack.hashes[rising], levels[rising])
    return Stack(stack.hashes[kept], np.maximum(stack.levels, levels)[kept])
