"""One simulated sidecar's disk: the daemon's own index and choice of blocks. Its reads and writes take no time."""

import numpy as np

from kvpool.protocol.keys import Keys, leading
from kvpool_cli.replay.number_index import NumberIndex
from kvpool_common.api.reports import DiskClaim
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.disk_index import DiskIndex
from kvpool_sidecar.cache.disk_reports import DiskReportQueue
from kvpool_sidecar.cache.write_behind import WriteBehind


class SimulatedDisk:
    def __init__(self, pool: BlockPool, directory: Directory, member: int, *, rows: int) -> None:
        self.index, self.write_behind = DiskIndex(rows, index_type=NumberIndex), WriteBehind(pool)
        self.written = 0
        self._pool, self._directory, self._member = pool, directory, member
        self._reports = DiskReportQueue(self.index)
        self.index.add_rows(0, np.zeros((rows, 2), np.uint64), np.zeros(rows, np.int64))
        directory.disks.note_can_write(member, True)

    def use(self, keys: Keys) -> int:
        """Return how many leading keys are here."""
        return leading(self.index.use(keys, now=self._pool.slots.clock) >= 0)

    def write_due(self) -> None:
        for keys in self._directory.disks.take_refreshes(self._member):
            self.use(keys)
        if not self.write_behind.changed:
            return
        blocks = self.write_behind.examine(self.write_behind.scan(), reset_at=0)
        blocks = blocks.part(self.index.refresh(blocks.keys, blocks.used_at) < 0)
        if not len(blocks.keys):
            return
        claim = DiskClaim(blocks.keys, blocks.spare, self.index.keeps_for(self._pool.slots.clock))
        blocks = blocks.part(self._directory.claim_for_disk(self._member, claim)).latest_first()
        rows = self.index.begin_writes(blocks.keys)
        self.index.end_writes(rows, np.ones(len(rows), bool), blocks.used_at[: len(rows)])
        self.index.note_claimed(blocks.keys)
        self.written += len(rows)
        self._reports.follow(self.index.take_changes())
        while self._reports.pending:
            self._directory.disks.apply(self._member, self._reports.take(self.index))
