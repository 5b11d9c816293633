"""A bound that no real policy reaches: one cache that knows the future, and evicts what is needed last."""

import numpy as np

from kvpool.protocol.keys import Indices, leading
from kvpool_cli.replay.driver import Counters
from kvpool_cli.replay.workload import NO_BLOCKS, Workload
from kvpool_metaserver.directory.directory import RedundancyCounts

_SHORTLIST_BLOCKS = 4096


class BeladyCache:
    """A cluster of one node. It must be given the workload's lookups in the order of their times."""

    def __init__(self, workload: Workload, *, slots: int) -> None:
        self._slots = slots
        self._resident = np.zeros(workload.block_count, bool)
        prompts = [request.prompt for request in sorted(workload.requests, key=lambda request: request.lookup_ms)]
        self._next_use = np.full(workload.block_count, len(prompts), np.int32)  # as the number of a lookup
        self._uses_after = []  # for each lookup to come, last first: the next use of its blocks
        for number in reversed(range(len(prompts))):
            self._uses_after.append(self._next_use[prompts[number]])
            self._next_use[prompts[number]] = number
        self._never = len(prompts)
        self._depths = max(len(request.prompt) + len(request.answer) for request in workload.requests)
        self._rank = np.zeros(workload.block_count, np.int64)  # the highest is evicted first
        # Every resident block with a rank of `_bar` or more is on the shortlist, so an eviction need not look at all.
        self._shortlist, self._bar = [NO_BLOCKS], 0
        self._listed = np.zeros(workload.block_count, bool)
        self._held = self._hits = self._missed = self._evicted = 0

    def advance(self, now_ms: int) -> None:
        pass

    def load(self, node: int, blocks: Indices) -> None:
        hits = leading(self._resident[blocks])
        self._hits += hits
        self._missed += len(blocks) - hits
        self._next_use[blocks] = self._uses_after.pop()
        self._list_as_victims(blocks)

    def save(self, node: int, blocks: Indices) -> Indices:
        blocks = blocks[: self._slots]
        self._held += len(blocks) - int(np.count_nonzero(self._resident[blocks]))
        self._resident[blocks] = False  # set aside, so that the chain does not evict itself
        if self._held > self._slots:
            self._evict(self._held - self._slots)
        self._resident[blocks] = True
        self._list_as_victims(blocks)
        return NO_BLOCKS

    def demote(self, node: int, blocks: Indices) -> None:
        """There is one class."""

    def decode_share(self, node: int) -> None:
        """There is one side."""

    def settle(self) -> None:
        """There is no directory."""

    def redundancy(self) -> RedundancyCounts:
        return RedundancyCounts(self._held, self._held, {"1": self._held, "2": 0, "3": 0, "4+": 0})

    def counters(self) -> Counters:
        return Counters(self._hits, self._missed, 0, self._evicted)

    def _list_as_victims(self, chain: Indices) -> None:
        """Of two blocks with the same next use, the deeper one goes first, and then the one with the lower number."""
        next_use, depths = self._next_use[chain].astype(np.int64), np.arange(len(chain))
        # Only blocks that are never used again can share both their next use and their depth.
        ties = np.where(next_use == self._never, (depths + 1) * len(self._rank) - chain, depths)
        self._rank[chain] = ranks = next_use * self._depths + ties
        new = chain[(ranks >= self._bar) & self._resident[chain] & ~self._listed[chain]]
        self._listed[new] = True
        self._shortlist.append(new)

    def _evict(self, count: int) -> None:
        blocks = np.concatenate(self._shortlist)
        self._listed[blocks] = False
        blocks = blocks[self._resident[blocks] & (self._rank[blocks] >= self._bar)]
        if len(blocks) < count:
            blocks, self._bar = self._resident.nonzero()[0], 0
        if len(blocks) > count + 2 * _SHORTLIST_BLOCKS:
            blocks, _ = self._highest(blocks, count + _SHORTLIST_BLOCKS)
            self._bar = int(self._rank[blocks].min())
        victims, rest = self._highest(blocks, count)
        self._resident[victims] = False
        self._listed[rest] = True
        self._shortlist = [rest]
        self._held -= count
        self._evicted += count

    def _highest(self, blocks: Indices, count: int) -> tuple[Indices, Indices]:
        """Return the `count` blocks of the highest rank, and the others."""
        ordered = blocks[np.argpartition(self._rank[blocks], -count)]
        return ordered[-count:], ordered[:-count]
