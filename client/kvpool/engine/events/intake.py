"""Carry runs of blocks from the scheduler's thread to the announcer, and pack them for its catalog."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from kvpool.engine.events.blocks import Run
from kvpool.engine.events.catalog import Descriptions
from kvpool.engine.scheduler.view import block_key
from kvpool.protocol.keys import KeyMaker


class Intake:
    """`put` is for the scheduler's thread, and the rest for one other."""

    def __init__(self, *, most_kept: int) -> None:
        self._runs: deque[Run] = deque()
        self._kept: deque[Run] = deque()  # those that could not be entered yet
        self._kept_blocks, self._most_kept = 0, most_kept

    def put(self, run: Run) -> None:
        self._runs.append(run)

    def take(self) -> list[Run]:
        runs, self._kept, self._kept_blocks = [*self._kept, *self._take_new()], deque(), 0
        return runs

    def put_back(self, runs: list[Run]) -> None:
        """Keep only the latest, since the sidecar may never answer."""
        self._kept.extend(runs)
        self._kept_blocks += sum(len(run.hashes) for run in runs)
        while self._kept_blocks > self._most_kept:
            self._kept_blocks -= len(self._kept.popleft().hashes)

    def trim(self) -> None:
        self.put_back(self._take_new())

    def _take_new(self) -> list[Run]:
        return [self._runs.popleft() for _ in range(len(self._runs))]


def pack(runs: list[Run], maker: KeyMaker, *, group: int, piece: int) -> Iterator[Descriptions]:
    """Yield `piece` blocks at a time. The runs are handled together, since most have just one block."""
    hashes = [each for run in runs for each in run.hashes]
    parents = [each for run in runs for each in (run.parent, *run.hashes[:-1])]
    extras = np.fromiter((each for run in runs for each in run.extras), object, len(hashes))
    tokens = np.concatenate([np.array(run.tokens, np.uint32) for run in runs]).reshape(len(hashes), -1)
    distinct = list(dict(zip(hashes, range(len(hashes)), strict=True)).values())
    for start in range(0, len(distinct), piece):
        chosen = distinct[start : start + piece]
        keys = maker.derive_each([block_key(hashes[at], group) for at in chosen])
        parent_keys = maker.derive_each([block_key(parents[at] or hashes[at], group) for at in chosen])
        parent_keys[[parents[at] is None for at in chosen]] = 0
        packed = np.array([hashes[at] for at in chosen], f"V{len(hashes[0])}")
        yield Descriptions(keys, parent_keys, packed, tokens[chosen], extras[chosen])
