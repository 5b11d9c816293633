"""One simulated sidecar, and its hand-over: the daemon's own giver, with plain calls where the daemon has gRPC."""

import numpy as np

from kvpool.protocol.keys import Keys, Mask
from kvpool.protocol.layout import SlotTable
from kvpool_cli.replay.number_index import NumberIndex
from kvpool_cli.replay.simulated_disk import SimulatedDisk
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.inventory import Inventory
from kvpool_sidecar.cache.offers import Offer, Room
from kvpool_sidecar.cache.reports import ReportQueue
from kvpool_sidecar.hand_over.giver import Giver, Taken

_BLOCK_BYTES = 1  # no bytes move, so they put no limit on a piece


class SimulatedNode:
    def __init__(self, directory: Directory, *, slots: int, disk_rows: int = 0) -> None:
        self.member = directory.join()
        self.pool = BlockPool(SlotTable.in_memory(slots), policy=directory.policy, index_type=NumberIndex)
        self._directory, self._reports = directory, ReportQueue(self.pool)
        self.disk = SimulatedDisk(self.pool, directory, self.member, rows=disk_rows) if disk_rows else None

    def read(self, keys: Keys, *, hit: bool = False) -> int:
        """Return how many leading keys are here. They count as used, and with `hit` as loaded by its own engine."""
        slots = self.pool.pin(keys)
        self.pool.unpin(slots, hit=hit)
        return len(slots)

    def read_from_disk(self, keys: Keys) -> int:
        """For a peer, which reads them from this node's memory."""
        assert self.disk is not None, "the directory lists it"
        return self.pool.commit(self.pool.reserve(keys[: self.disk.use(keys)], fetched=True))

    def report(self) -> None:
        self._reports.follow(changes := self.pool.take_changes())
        if self.disk:
            self.disk.write_behind.follow(changes)
        while self._reports.pending:
            report = self._reports.take()
            self._reports.apply_owner_counts(report, self._directory.apply(self.member, report))

    def apply_hints(self) -> None:
        for hint in self._directory.take_hints(self.member):
            self._reports.apply_hint(hint)

    def hand_over(self, takers: list["SimulatedNode"]) -> int:
        """Return how many blocks have moved."""
        self.pool.leaving = True
        self._directory.note_going(self.member)
        inventory = Inventory()
        giver = Giver(
            lambda: inventory.list(self.pool.snapshot(), reset_at=0),
            _Others(self, takers, self._directory),
            block_bytes=_BLOCK_BYTES,
        )
        giver.run()
        return giver.handed_over

    def leave(self) -> None:
        self._directory.leave(self.member)
        while self._directory.sweep():
            pass


class _Others:
    """The giver's `Others`. A taker reports each piece at once, so the directory is never behind."""

    def __init__(self, giver: SimulatedNode, takers: list[SimulatedNode], directory: Directory) -> None:
        self._giver, self._takers, self._directory = giver, takers, directory

    def rooms(self) -> dict[SimulatedNode, Room]:
        return {taker: taker.pool.room() for taker in self._takers}

    def last_copies(self, keys: Keys) -> Mask:
        return ~self._directory.held_by_those_staying(keys) & self._giver.pool.has(keys)

    def adopt(self, taker: SimulatedNode, blocks: Offer) -> Taken:
        taker.pool.adopt(blocks)
        return self._answer(taker, blocks, moved=0)

    def offer(self, taker: SimulatedNode, blocks: Offer) -> Taken:
        pool = taker.pool
        moved = pool.commit(pool.reserve_offered(blocks.part(np.flatnonzero(~pool.has(blocks.keys)))))
        return self._answer(taker, blocks, moved=moved)

    def _answer(self, taker: SimulatedNode, blocks: Offer, *, moved: int) -> Taken:
        taker.report()
        for node in self._takers:
            node.apply_hints()
        return Taken(taker.pool.has(blocks.keys), moved, taker.pool.room())
