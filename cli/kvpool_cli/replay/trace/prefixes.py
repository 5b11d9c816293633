"""Number blocks by their whole prefix, as an engine's block hashes do.

An id may stand for its block's tokens alone, as in Bailian's traces. The same tokens after another prefix have another
KV cache, so they get another number. Ids that already depend on their prefix are only renumbered.
"""

import numpy as np

from kvpool.protocol.keys import Indices, leading
from kvpool_cli.replay.trace.rows import Ids

_ROOT = -1


class PrefixTree:
    """A radix tree. The blocks that a prompt adds are one run of numbers, so it needs no entry for each block."""

    def __init__(self) -> None:
        self.block_count = 0
        self._runs: dict[tuple[int, int], tuple[int, Ids]] = {}  # (block before, first id) -> (first number, ids)

    def number(self, ids: Ids) -> Indices:
        """Blocks are numbered in the order in which they first appear."""
        numbers = np.arange(len(ids))
        done, before = 0, _ROOT
        while done < len(ids):
            rest = ids[done:]
            branch = before, int(rest[0])
            if branch not in self._runs:
                self._runs[branch] = self.block_count, rest.copy()  # a view would keep the whole prompt alive
                self.block_count += len(rest)
            first, run = self._runs[branch]
            shared = leading(run[: len(rest)] == rest[: len(run)])
            numbers[done : done + shared] += first - done
            done, before = done + shared, first + shared - 1
        return numbers
