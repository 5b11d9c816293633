"""Sidecars cut down to what the metaserver sees: the real pool, reporter and directory client, in this process."""

import threading
from contextlib import contextmanager

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.layout import Header, SlotTable
from kvpool_common.api.status import MemberStatus
from kvpool_common.auth.token import Token
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.counters import StatCounters
from kvpool_sidecar.directory.client import DirectoryClient
from kvpool_sidecar.directory.reporter import Reporter
from kvpool_sidecar.disk.store import DiskStore
from kvpool_sidecar.local_pool import LocalPool


class LightSidecar:
    """Its pool is full, of blocks that no other has."""

    def __init__(self, metaserver, number, *, blocks):
        self.keys = np.random.default_rng(number).integers(1 << 64, size=(blocks, 2), dtype=np.uint64)
        cache, pool, counters = BlockPool(SlotTable.in_memory(blocks), pool_id=1), LocalPool(), StatCounters()
        cache.commit(cache.reserve(self.keys))
        cache.take_changes()
        pool.put_in_service(Header(1, 0, 1, blocks, b""), cache)
        status = MemberStatus(name=f"member-{number}", address=f"127.0.0.1:{number + 1}")  # never dialled
        self.directory = DirectoryClient(Token(None), counters)
        self.reporter = Reporter(
            pool, self.directory, counters, disk=DiskStore(pool), status=lambda: status, group=str, fingerprint=str
        )
        self.thread = threading.Thread(target=self.reporter.run, args=([metaserver],), daemon=True)


def are_all_listed(metaserver, sidecars):
    """Whether each is joined and visible, and the directory has their records and no others."""
    return (
        all(sidecar.directory.joined for sidecar in sidecars)
        and metaserver.get("/v1/redundancy")["ownerRecords"] == sum(len(sidecar.keys) for sidecar in sidecars)
        and len(metaserver.get("/v1/members")) == len(sidecars)
    )


@contextmanager
def light_sidecars(metaserver, count, *, blocks):
    sidecars = [LightSidecar(metaserver.listen, number, blocks=blocks) for number in range(count)]
    for sidecar in sidecars:
        sidecar.thread.start()
    try:
        yield sidecars
    finally:
        for sidecar in sidecars:
            sidecar.reporter.leave()
        for sidecar in sidecars:
            sidecar.thread.join(deadlines.DIRECTORY_SILENCE)
