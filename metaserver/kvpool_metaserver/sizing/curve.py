"""The hits that one LRU cache of each size would have had in the last five minutes, among members that share blocks.

The blocks that were asked for and those that really hit are counted exactly. The sample only says which of the hits a
size would have lost, and which of the misses it would have won. So a hot system prompt cannot skew the curve by being
in the sample or out of it, and blocks from before the metaserver's start count as the hits that they are.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvpool_common.api.uses import MAX_LEVEL, Uses
from kvpool_metaserver.sizing import backlog, stack

FACTORS = (0.5, 1, 2, 4, 8)
WINDOW_SECONDS = 300
LATE_SECONDS = 3.0  # for which a use waits for earlier ones from other sidecars

# A tally has these sizes after those of `FACTORS`.
UNLIMITED = len(FACTORS)
WITHOUT_COPIES = UNLIMITED + 1  # the memory less what second copies take

_MOST_UNSETTLED = 1 << 15
_SAMPLES_PER_SECOND = 10_000  # the level rises to keep to this
_FEWEST_SAMPLES = stack.EXACT_DEPTH // 2  # but leaves so many for the blocks of a full pool


class Memory(NamedTuple):
    blocks: int
    redundancy: float

    def sizes(self) -> list[float]:
        return [*(factor * self.blocks for factor in FACTORS), math.inf, self.blocks / max(1, self.redundancy)]


def _for_each_size() -> NDArray[np.float64]:
    return np.zeros(WITHOUT_COPIES + 1)


@dataclass
class Tally:
    """In blocks. The first two are exact, and the others estimates from the sample."""

    asked: int = 0
    found: int = 0
    missed: int = 0
    lost: NDArray[np.float64] = field(default_factory=_for_each_size)
    won: NDArray[np.float64] = field(default_factory=_for_each_size)

    def __iadd__(self, other: Self) -> Self:
        self.asked += other.asked
        self.found += other.found
        self.missed += other.missed
        self.lost += other.lost
        self.won += other.won
        return self

    def hits(self) -> NDArray[np.float64]:
        share_won = np.minimum(self.won / max(1, self.missed), 1)
        hits: NDArray[np.float64] = np.maximum(self.found - self.lost, 0) + share_won * (self.asked - self.found)
        return hits


class Curve:
    def __init__(self, *, now: float) -> None:
        self.level = 0  # at which the sidecars should sample
        self._stack = stack.EMPTY
        self._unsettled = backlog.NO_USES
        self._tallies: deque[tuple[float, Tally]] = deque()  # each with the time of its last call
        self._settled_at = now
        self._reset_at: float | None = None

    def note_reset(self, at: float) -> None:
        """No amount of memory keeps a block through a reset."""
        self._reset_at = at

    def settle(self, arrived: list[Uses], memory: Memory, *, now: float) -> None:
        """Take in the uses that no earlier one can precede any more."""
        blocks = sum(len(uses.hashes) << uses.level for uses in arrived)
        self.level = _level_for(blocks / max(1.0, now - self._settled_at), memory)
        uses = backlog.merge([self._unsettled, *arrived])
        settled, self._unsettled = backlog.split(uses, at=now - LATE_SECONDS, most_later=_MOST_UNSETTLED)
        reset_at = None
        if self._reset_at is not None and self._reset_at <= now - LATE_SECONDS:
            reset_at, self._reset_at = self._reset_at, None
        tally, self._stack = _play(self._stack, settled, memory, reset_at)
        if tally.asked:
            self._tallies.append((float(settled.calls["at"][-1]), tally))
        while self._tallies and self._tallies[0][0] < now - WINDOW_SECONDS:
            self._tallies.popleft()
        self._settled_at = now

    def tally(self, memory: Memory) -> Tally:
        """As of the last `settle`, with the uses that it has kept back."""
        total, _ = _play(self._stack, self._unsettled, memory, self._reset_at)
        for _, tally in self._tallies:
            total += tally
        return total


def _level_for(blocks_per_second: float, memory: Memory) -> int:
    wanted = int(blocks_per_second // _SAMPLES_PER_SECOND).bit_length()
    return min(wanted, (memory.blocks // _FEWEST_SAMPLES >> 1).bit_length(), MAX_LEVEL)


def _play(blocks: stack.Stack, uses: Uses, memory: Memory, reset_at: float | None) -> tuple[Tally, stack.Stack]:
    if reset_at is None:
        return _count(blocks, uses, memory)
    before, after = backlog.split(uses, at=reset_at)
    (tally, _), (later, blocks) = _count(blocks, before, memory), _count(stack.EMPTY, after, memory)
    tally += later
    return tally, blocks


def _count(blocks: stack.Stack, uses: Uses, memory: Memory) -> tuple[Tally, stack.Stack]:
    calls, lengths = uses.calls, uses.calls["sampled"]
    tally = Tally(int(calls["asked"].sum()), int(calls["found"].sum()))
    if not len(uses.hashes):
        return tally, blocks
    # A pool uses a call's blocks tail first, so that a prompt loses its end before its beginning.
    starts = uses.starts().repeat(lengths)
    from_head = (uses.starts() + lengths - 1).repeat(lengths) - np.arange(len(starts))
    is_asked, is_found = (calls["asked"] > 0).repeat(lengths), from_head < calls["sampled_found"].repeat(lengths)
    is_missed = is_asked & ~is_found
    hashes = uses.hashes[starts + from_head]
    reuses, blocks = stack.use(blocks, hashes, stores=~is_missed, call_starts=starts, level=uses.level)

    tally.missed = int(np.count_nonzero(is_missed)) << uses.level
    found, missed = reuses.weights * is_found[reuses.positions], reuses.weights * is_missed[reuses.positions]
    for number, size in enumerate(memory.sizes()):
        fits = reuses.depths < size
        tally.lost[number], tally.won[number] = found.sum(where=~fits), missed.sum(where=fits)
    return tally, blocks
