"""When a pool was reset, so that no hand-over brings back what a reset removed. Times are the pool's, and 0 is never.

A user resets a fleet by calling each engine. That misses a pod that is leaving, and a new pod that has taken blocks
over before its engine has attached. So those two follow the resets of the other pods, which the directory tells them.
"""

import numpy as np
from numpy.typing import NDArray

CELLS = 3
_RESET, _EMPTIED, _PROVISIONAL = range(CELLS)


class ResetTimes:
    def __init__(self, cells: NDArray[np.int64] | None = None) -> None:
        """`cells` may outlive the process."""
        self._cells = np.zeros(CELLS, np.int64) if cells is None else cells
        self.following_since: int | None = None

    @property
    def reset_at(self) -> int:
        return int(self._cells[_RESET])

    @property
    def emptied_at(self) -> int:
        """Of the last reset that removed every block. One engine's reset leaves those that other engines may load."""
        return int(self._cells[_EMPTIED])

    @property
    def is_provisional(self) -> bool:
        """The pool has taken blocks over, and no engine has attached since."""
        return bool(self._cells[_PROVISIONAL])

    def note_reset(self, at: int) -> None:
        self._cells[_RESET] = max(at, self.reset_at)

    def note_emptied(self) -> None:
        self._cells[_EMPTIED] = self.reset_at

    def follow(self, now: int) -> None:
        self.following_since = self.following_since or now

    def begin_provisional(self, now: int) -> None:
        self._cells[_PROVISIONAL] = now
        self.follow(now)

    def end_provisional(self) -> None:
        """The pool follows until the directory's next answer, which may tell of a reset from before now."""
        self._cells[_PROVISIONAL] = 0

    def hear(self, others_reset_at: int, *, now: int, leaving: bool) -> bool:
        """Return whether the pool must be reset as of that time."""
        missed = self.following_since is not None and others_reset_at > self.following_since
        if not (leaving or self.is_provisional):
            self.following_since = None
        elif missed:
            self.following_since = now
        return missed
