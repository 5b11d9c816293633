"""The product's pool and directory, addressed by small integers instead of keys."""

import numpy as np

from kvpool.protocol.keys import KeyMaker
from kvpool.protocol.layout import SlotTable
from kvpool_common.policy import POLICIES
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.reports import ReportQueue
from kvpool_sidecar.cache.slots import RECLAIMABLE, RETAINED

_KEYS = KeyMaker("test", 1).derive_each([number.to_bytes(16) for number in range(1 << 16)])
_NUMBERS = {key.tobytes(): number for number, key in enumerate(_KEYS)}


def keys(*blocks):
    return _KEYS[np.array(blocks, np.intp)]


def numbers(found):
    return [_NUMBERS[key.tobytes()] for key in found]


class Node:
    def __init__(self, slots, policy=POLICIES["two-class"], *, directory=None, table=None):
        self.table = table or SlotTable.in_memory(slots)
        self.pool = BlockPool(self.table, policy=directory.policy if directory else policy)
        self.directory, self._reports = directory, None
        if directory:
            self.join()

    def join(self):
        self.member = self.directory.join()
        self.pool.take_changes()
        self._reports = ReportQueue(self.pool)

    @property
    def reports(self):
        self._reports.follow(self.pool.take_changes())
        return self._reports

    def save(self, *blocks):
        return self.pool.commit(self.pool.reserve(keys(*blocks)))

    def fetch(self, *blocks):
        return self.pool.commit(self.pool.reserve(keys(*blocks), fetched=True))

    def hit(self, *blocks):
        slots = self.pool.pin(keys(*blocks))
        self.pool.unpin(slots, hit=True)
        return len(slots)

    def report(self):
        while self.reports.pending:
            report = self.reports.take()
            self.reports.apply_owner_counts(report, self.directory.apply(self.member, report))

    def hear(self):
        for hint in self.directory.take_hints(self.member):
            self.reports.apply_hint(hint)

    def _in(self, state):
        return set(numbers(self.table.keys[self.table.states == state]))

    @property
    def retained(self):
        return self._in(RETAINED)

    @property
    def reclaimable(self):
        return self._in(RECLAIMABLE)

    @property
    def resident(self):
        return self.retained | self.reclaimable
