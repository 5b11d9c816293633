"""Stands for an engine: makes timed calls on one store, and checks every byte that comes back. Needs numpy alone."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.results import require
from bench.stores.base import Prefix, Store

_STAMP_EVERY = 512  # words, so once a page
_CHURN_PROMPTS = 1 << 40  # numbered apart from the timed ones


class SyntheticEngine:
    """A block holds noise that depends on its place in the prefix, with its prompt's number on every page."""

    def __init__(self, store: Store, *, call_bytes: int) -> None:
        self._store = store
        words = store.memory.shape[1] // 8
        self._noise = np.random.default_rng(0).integers(1 << 62, size=(call_bytes // 8 // words, words))

    def save(self, prefixes: list[Prefix]) -> float | None:
        """Return the seconds that all calls took, or None if the store did not take every block."""
        self.fill(prefixes)
        return self.time_saves(prefixes)

    def load(self, prefixes: list[Prefix]) -> float | None:
        self.clear(prefixes)
        if seconds := self.time_loads(prefixes):
            self.check(prefixes)
        return seconds

    def restamp_and_save(self, prefix: Prefix) -> float | None:
        """Like `save`, at little cost beside the store's. The memory must hold a prefix of that length already."""
        _stamp(self._words(prefix), prefix)
        return self.time_saves([prefix])

    # The steps of a save and of a load, for a row that does something between them.

    def fill(self, prefixes: list[Prefix]) -> None:
        for prefix in prefixes:
            self._words(prefix)[:] = self._expected(prefix)
        self._push_out_of_cache()

    def clear(self, prefixes: list[Prefix]) -> None:
        for prefix in prefixes:
            self._words(prefix)[:] = 0
        self._push_out_of_cache()

    def time_saves(self, prefixes: list[Prefix]) -> float | None:
        seconds = self._timed(self._store.save, prefixes)
        return sum(seconds) if seconds else None

    def time_loads(self, prefixes: list[Prefix]) -> float | None:
        seconds = self._timed(self._store.load, prefixes)
        return sum(seconds) if seconds else None

    def check(self, prefixes: list[Prefix]) -> None:
        for prefix in prefixes:
            require(np.array_equal(self._words(prefix), self._expected(prefix)), "A load gave wrong bytes.")

    def lookup(self, prefixes: list[Prefix]) -> float | None:
        """Return the median call's seconds."""
        seconds = self._timed(self._store.lookup, prefixes)
        return statistics.median(seconds) if seconds else None

    def count(self, prefix: Prefix) -> int:
        call = self._store.prepare(prefix)
        found = self._store.lookup(call)
        self._store.finish(call)
        return found

    def settle(self) -> None:
        self._store.settle()

    def churn(self, blocks: int, pool_blocks: int, seed: int) -> None:
        """Save prompts of mixed lengths, and read parts of recent ones again, which shuffles the order of eviction."""
        choose = random.Random(seed)
        saved: list[Prefix] = []
        longest = min(max(2, pool_blocks // 32), len(self._store.memory))
        while blocks > 0:
            saved.append(Prefix((seed + 1) * _CHURN_PROMPTS + len(saved), choose.randint(1, longest)))
            self._timed(self._store.save, saved[-1:])
            blocks -= saved[-1].length
            earlier = choose.choice(saved[-pool_blocks // longest :])
            self._timed(self._store.load, [earlier._replace(length=choose.randint(1, earlier.length))])

    def _timed(self, action: Callable[[Any], int], prefixes: list[Prefix]) -> list[float] | None:
        calls, seconds, whole = [self._store.prepare(prefix) for prefix in prefixes], [], True
        for prefix, call in zip(prefixes, calls, strict=True):
            start = time.perf_counter()
            done = action(call)
            seconds.append(time.perf_counter() - start)
            whole &= done == prefix.length
        for call in calls:
            self._store.finish(call)
        return seconds if whole else None

    def _words(self, prefix: Prefix) -> Any:
        return self._store.memory[prefix.place].view(np.int64)

    def _expected(self, prefix: Prefix) -> Any:
        blocks = self._noise[: prefix.length]
        _stamp(blocks, prefix)
        return blocks

    def _push_out_of_cache(self) -> None:
        self._noise.max()


def _stamp(words: Any, prefix: Prefix) -> None:
    words[:, ::_STAMP_EVERY] = (prefix.prompt << 16) + np.arange(prefix.length)[:, None]
