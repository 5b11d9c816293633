"""Count a batch of lookups by the memory that each block would have needed, and estimate hits from such counts.

The blocks that were asked for and those that really hit are counted exactly. The sample only says which of the hits a
size would have lost, and which of the misses it would have won. So a hot system prompt cannot skew the curve by being
in the sample or out of it, and blocks from before the metaserver's start count as the hits that they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool_common.api.uses import Uses
from kvpool_metaserver.sizing import stack

Floats = NDArray[np.float64]

# Sizes, as multiples of the pool's. The smallest serve for its memory without its disks, which may be far larger.
_STEPS = 2 ** (np.arange(-12 * 32, 8 * 32 + 1) / 32)


class Tally(NamedTuple):
    """In blocks. The first three are exact, and the others estimates from the sample."""

    capacity: float
    asked: int
    found: int
    missed: int
    unplaced: float  # found, though the stack did not have them
    found_within: Floats  # of each of `_STEPS`, and then of unlimited memory
    missed_within: Floats


def count(blocks: stack.Stack, uses: Uses, *, capacity: float) -> tuple[Tally, stack.Stack]:
    calls, lengths = uses.calls, uses.calls["sampled"]
    # A pool uses a call's blocks tail first, so that a prompt loses its end before its beginning.
    starts = uses.starts().repeat(lengths)
    from_head = (uses.starts() + lengths - 1).repeat(lengths) - np.arange(len(starts))
    is_found = from_head < calls["sampled_found"].repeat(lengths)
    is_missed = (calls["asked"] > 0).repeat(lengths) & ~is_found
    hashes = uses.hashes[starts + from_head]
    reuses, blocks = stack.use(blocks, hashes, moves=~is_missed, call_starts=starts, level=uses.level)

    steps = (_STEPS * capacity).searchsorted(reuses.depths, "right")
    found, missed = (
        np.bincount(steps, reuses.weights * which[reuses.positions], len(_STEPS) + 1).cumsum(dtype=np.float64)
        for which in (is_found, is_missed)
    )
    all_found, all_missed = (int(np.count_nonzero(which)) << uses.level for which in (is_found, is_missed))
    asked, really_found = int(calls["asked"].sum()), int(calls["found"].sum())
    return Tally(capacity, asked, really_found, all_missed, all_found - found[-1], found, missed), blocks


def hits(tallies: Sequence[Tally], sizes: Floats) -> Floats:
    """For LRU caches of these sizes, in blocks, which may be infinite."""
    lost, won = np.zeros(len(sizes)), np.zeros(len(sizes))
    for tally in tallies:
        steps = np.append(_STEPS * tally.capacity, np.finfo(float).max)
        lost += tally.found_within[-1] - np.interp(sizes, steps, tally.found_within)
        won += np.interp(sizes, steps, tally.missed_within)
    asked, found = sum(tally.asked for tally in tallies), sum(tally.found for tally in tallies)
    share_won = np.minimum(won / max(1, sum(tally.missed for tally in tallies)), 1)
    estimate: Floats = np.maximum(found - lost, 0) + share_won * (asked - found)
    return estimate
