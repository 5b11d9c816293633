"""The sidecar's parts, wired together, and what they say of themselves."""

import logging
import socket
import time
from pathlib import Path

from kvpool.protocol import deadlines
from kvpool.protocol.notices import read_notices
from kvpool_common.api.status import ClassCounts, Classes, MemberStatus, Stats
from kvpool_common.auth.token import Token
from kvpool_common.policy import Role
from kvpool_common.process import start_vital_thread
from kvpool_sidecar.cache.slots import RECLAIMABLE, RETAINED
from kvpool_sidecar.directory.client import DirectoryClient
from kvpool_sidecar.engines.calls import EngineCalls, Line
from kvpool_sidecar.engines.server import EngineServer
from kvpool_sidecar.fetch.fetcher import Fetcher
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.peers.client import Peers
from kvpool_sidecar.peers.service import PeerService
from kvpool_sidecar.settings import Settings
from kvpool_sidecar.storage.pool_file import PoolFile
from kvpool_sidecar.transport.nixl import Transport

_ALLOCATION_RETRY_SECONDS = 5.0


class Sidecar:
    def __init__(self, settings: Settings, token: Token) -> None:
        self.settings, self.token = settings, token
        self.store = LocalPool(PoolFile(Path(settings.pool_dir), settings.size, settings.memory_file), settings.socket)
        self._transport = Transport(settings, self.store.file, self.token)
        self.directory = DirectoryClient(settings, self.store, self.token, self.status, lambda: self._transport.group)
        self._peers = Peers(self.token)
        self._fetcher = Fetcher(self.store, self.directory, self._peers, self._transport)
        self.peer_service = PeerService(self.store, self._transport, self.token, settings.listen)
        self._has_served = False

    def start(self, engine_listener: socket.socket) -> None:
        start_vital_thread("pool", self._allocate_then_share)
        start_vital_thread("engines", lambda: EngineServer(self.store, self._calls_for).serve(engine_listener))
        start_vital_thread("directory", self.directory.run)

    def keep_up(self) -> None:
        with self.store.lock:
            self.store.keep_up()
        self.peer_service.end_stale_leases()
        self._peers.keep_only(self.directory.roster)

    def leave(self) -> None:
        """Leave the directory, and let peers finish reading."""
        self.directory.leave()
        self.peer_service.drain(deadlines.DRAIN)

    def close(self) -> None:
        """The process must end next: the store's lock is never given back."""
        self.store.lock.acquire()
        if self.store.allocated:
            self.store.file.close()

    def reset(self) -> None:
        with self.store.lock:
            if self.store.leases:
                self.store.leases.pool.reset()
        self.directory.report_soon()
        logging.info("Emptied the pool, as asked through the admin API.")

    def unready(self) -> str | None:
        if not self.store.allocated:
            return self.store.memory_trouble or "Allocating the pool."
        # Sharing gets one try first. It is no condition, since local hits need none of it.
        transport_tried = not self.settings.metaservers or self._transport.agent or self._transport.trouble
        self._has_served |= bool(transport_tried and self.directory.has_tried)
        return None if self._has_served else "Starting to share."

    def status(self) -> MemberStatus:
        store, agent = self.store, self._transport.agent
        troubles = {
            "memory": store.memory_trouble,
            "transport": self._transport.trouble,
            "engineRefused": store.refusal,
        }
        status = MemberStatus(
            name=self.settings.name,
            address=str(self.settings.advertised),
            role=self.settings.role or Role.MIXED,
            transport=agent.started.transport if agent else "none",
            unreachable_peers=self._peers.unreachable(),
            notices=read_notices(self.settings.socket) | {kind: text for kind, text in troubles.items() if text},
        )
        with store.lock:
            status.policy, status.engines, status.stats = store.policy.value, len(store.engines), self._stats()
            if identity := store.identity:
                status.fingerprint, status.fingerprint_parts = identity.fingerprint, identity.parts
                if self.settings.role is None and identity.role in list(Role):
                    status.role = Role(identity.role)
            if store.leases:
                slots, status.block_bytes = store.leases.pool.slots, store.file.header.block_bytes
                status.capacity_blocks, status.free_blocks = slots.capacity, slots.free_count
                retained, reclaimable = (
                    ClassCounts(
                        blocks=slots.count(c),
                        bytes=slots.count(c) * status.block_bytes,
                        evicted=store.counts.evicted[c],
                    )
                    for c in (RETAINED, RECLAIMABLE)
                )
                status.classes = Classes(retained=retained, reclaimable=reclaimable)
        return status

    def _stats(self) -> Stats:
        counts, tallies, leases = self.store.counts, self.store.tallies, self.store.leases
        return Stats(
            local_hits=counts.local_hits,
            peer_hits=counts.peer_hits,
            misses=tallies.misses,
            saved=counts.saved,
            dropped_saves=counts.dropped_saves,
            leased=leases.pool.slots.leased_count if leases else 0,
            fetched_bytes=tallies.fetched_bytes,
            lookups=tallies.lookups,
            checkpoints_admitted=counts.checkpoints_admitted,
            checkpoints_withdrawn=counts.checkpoints_withdrawn,
            checkpoint_hits=counts.checkpoint_hits,
        )

    def _calls_for(self, engine: str, line: Line) -> EngineCalls:
        assert self.store.leases is not None, "an attached engine has a carved pool"
        self.directory.report_soon()
        return EngineCalls(
            engine, line, store=self.store, leases=self.store.leases, directory=self.directory, fetcher=self._fetcher
        )

    def _allocate_then_share(self) -> None:
        while not self.store.allocate():
            time.sleep(_ALLOCATION_RETRY_SECONDS)
        logging.info(
            "Serving a pool of %d MiB on %s; admin API on http://%s.",
            self.store.file.size >> 20,
            self.settings.socket,
            self.settings.admin,
        )
        self.directory.report_soon()
        if self.settings.metaservers:
            self._transport.run()
