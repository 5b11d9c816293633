"""A `LocalPool` in plain memory, and a source of blocks that moves no bytes."""

import itertools
import math
import queue
from concurrent.futures import Future

import numpy as np

from kvpool.protocol.layout import Header, SlotTable
from kvpool_sidecar.cache.block_pool import BlockPool, Origin
from kvpool_sidecar.cache.leases import Holder, HolderKind
from kvpool_sidecar.local_pool import LocalPool
from tests.unit.nodes import keys, numbers

BLOCK_BYTES = 64
PATIENCE = 30  # seconds, for another thread. No test waits that long unless it fails.


class SmallPool(LocalPool):
    def __init__(self, slots=8):
        super().__init__()
        self._slot_count, self._ids = slots, itertools.count(1000)
        self.carve()

    def carve(self):
        assert self.take_out_of_service()
        header = Header(next(self._ids), 1 << 20, BLOCK_BYTES, self._slot_count, b"")
        self.engine = Holder(header.pool_id, HolderKind.ENGINE, "engine")
        self.put_in_service(header, BlockPool(SlotTable.in_memory(header.slots), pool_id=header.pool_id))

    def save(self, *blocks):
        self.write(self.engine, lease := next(self._ids), keys(*blocks))
        return self.commit(self.engine, lease)

    def hold(self, *blocks):
        return self.read(self.engine, next(self._ids), keys(*blocks), expires=math.inf)

    @property
    def resident(self):
        return set(np.flatnonzero(self.has(self.header.pool_id, keys(*range(100)))).tolist())


class ListedSource:
    """Owner n is listed for the blocks `listed[n]`. `outcome(owner, blocks)` says how its read ends."""

    def __init__(self, *listed, outcome=lambda owner, blocks: True):
        self.listed, self.outcome, self.reads = listed, outcome, []
        self.gone = set()  # still listed, but no owner has them
        self.queries, self.avoided, self.refreshed = 0, set(), []

    def locate(self, wanted):
        self.queries += 1
        owners = [sum(1 << n for n, blocks in enumerate(self.listed) if block in blocks) for block in numbers(wanted)]
        return _Locations(self, np.array(owners, np.uint64).reshape(-1, 1))


class _Locations:
    def __init__(self, source, masks):
        self._source, self.masks = source, masks
        self.peer_disks = np.zeros(1, np.uint64)

    def origin(self, owner):
        return Origin.PEER

    def identity(self, owner):
        return owner

    def is_usable(self, owner):
        return owner not in self._source.avoided

    def refresh(self, owner, wanted, header):
        self._source.refreshed.append((owner, numbers(wanted)))

    def read(self, owner, piece):
        blocks = list(itertools.takewhile(lambda block: block not in self._source.gone, numbers(piece.keys)))
        self._source.reads.append((owner, [blocks[position] for position in piece.reserve(len(blocks)).positions]))
        outcome = self._source.outcome(owner, blocks)
        return outcome if isinstance(outcome, Future) else ended(outcome)


class Inbox(queue.SimpleQueue):
    """Takes what another thread passes to a callback."""

    def __call__(self, *arguments):
        self.put(arguments[0] if len(arguments) == 1 else arguments)

    def next(self):
        return self.get(timeout=PATIENCE)


def ended(result):
    future = Future()
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)
    return future
