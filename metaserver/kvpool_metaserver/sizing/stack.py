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

_POSITION_BITS = np.uint64(21)  # for the entries and a batch together. The other 43 bits tell hashes apart.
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


def use(stack: Stack, hashes: Hashes, *, moves: Mask, call_starts: Counts, level: int) -> tuple[Reuses, Stack]:
    """Find each block in turn, and put it on top if the use `moves` it. A miss does not, until the block is saved.

    `call_starts` has, for each use, the position of its call's first.
    """
    stack = _thinned(stack, np.full(len(stack.levels), level, np.uint8)) if level else stack
    old = len(stack.hashes)
    hashes = np.concatenate([stack.hashes, hashes])
    levels = np.concatenate([stack.levels, np.full(len(moves), level, np.uint8)])
    entries = np.concatenate([np.ones(old, bool), moves])
    previous = _previous_entries(hashes, entries)[old:]
    weights = entries.astype(np.int64) << levels
    positions = (previous >= 0).nonzero()[0]
    earlier, moved = previous[positions], moves[positions]

    # Above a block are the entries that were made after its own, less those that have moved again.
    weight_before = np.concatenate([[0], weights.cumsum()])
    made_since = weight_before[old + call_starts[positions]] - weight_before[earlier + 1]
    moved_again = _weight_of_greater_before(earlier, weights[earlier] * moved)

    entries[earlier[moved]] = False
    reuses = Reuses(positions, made_since - moved_again, weights[earlier])
    return reuses, _graded(Stack(hashes[entries], levels[entries]))


def _previous_entries(hashes: Hashes, entries: Mask) -> Counts:
    """For each position, return the last one before it that is an entry of the same block, or -1."""
    assert len(hashes) <= _POSITIONS
    packed = hashes & ~_POSITIONS | np.arange(len(hashes), dtype=np.uint64)
    packed.sort()  # many times faster than a stable argsort
    order = (packed & _POSITIONS).view(np.int64)
    packed >>= _POSITION_BITS
    repeats = (packed[1:] == packed[:-1]).nonzero()[0] + 1
    last_entry = np.maximum.accumulate(np.where(entries[order], np.arange(len(hashes)), -1))[repeats - 1]
    is_own = (last_entry >= 0) & (packed[last_entry] == packed[repeats])
    previous = np.full(len(hashes), -1)
    previous[order[repeats[is_own]]] = order[last_entry[is_own]]
    return previous


def _weight_of_greater_before(values: Counts, weights: Counts) -> Counts:
    """For each value, sum the weights of the greater ones before it. One that has a weight does not come again."""
    # A prompt's blocks make a run of consecutive values, which all have the same sum.
    runs = ((np.diff(values, prepend=-2) != 1) | np.diff(weights > 0, prepend=False)).nonzero()[0]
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
