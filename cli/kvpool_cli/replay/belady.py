"""A bound that no real policy reaches: one cache that knows the future, and evicts what is needed last."""

import heapq

import numpy as np

from kvpool.protocol.keys import Indices, leading
from kvpool_cli.replay.driver import Counters
from kvpool_cli.replay.workload import NO_BLOCKS, Workload
from kvpool_metaserver.directory.directory import RedundancyCounts


class BeladyCache:
    """A cluster of one node. It must be given the workload's lookups in the order of their times."""

    def __init__(self, workload: Workload, *, slots: int) -> None:
        self._slots = slots
        self._resident = np.zeros(workload.block_count, bool)
        prompts = [request.prompt for request in sorted(workload.requests, key=lambda request: request.lookup_ms)]
        self._next_use = np.full(workload.block_count, len(prompts))  # as the number of a lookup
        self._uses_after: list[Indices] = []  # for each lookup to come, last first: the next use of its blocks
        for number in reversed(range(len(prompts))):
            self._uses_after.append(self._next_use[prompts[number]])
            self._next_use[prompts[number]] = number
        self._victims: list[tuple[int, int, int]] = []  # a heap, in which a block's earlier entries are stale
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
        while self._held > self._slots:
            farthest, _, block = heapq.heappop(self._victims)
            if self._resident[block] and self._next_use[block] == -farthest:
                self._resident[block] = False
                self._held -= 1
                self._evicted += 1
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
        """Of two blocks with the same next use, the deeper one goes first."""
        depths = self._resident[chain].nonzero()[0]
        blocks = chain[depths]
        for entry in zip((-self._next_use[blocks]).tolist(), (-depths).tolist(), blocks.tolist(), strict=True):
            heapq.heappush(self._victims, entry)
