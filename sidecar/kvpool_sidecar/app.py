"""The sidecar's parts, wired together, and what the whole says of itself."""

import logging
import os
import socket
import time
from pathlib import Path

from kvpool.protocol import deadlines
from kvpool.protocol.notices import read_notices
from kvpool_common.api.roles import Role
from kvpool_common.api.status import Disk, MemberStatus
from kvpool_common.auth.token import Token
from kvpool_common.process import start_vital_thread
from kvpool_sidecar import metrics
from kvpool_sidecar.counters import StatCounters
from kvpool_sidecar.directory.client import DirectoryClient
from kvpool_sidecar.directory.reporter import Reporter
from kvpool_sidecar.disk.health import Health
from kvpool_sidecar.disk.source import DiskSource
from kvpool_sidecar.disk.store import DiskStore
from kvpool_sidecar.disk.worker import DiskWorker
from kvpool_sidecar.engines.calls import Services
from kvpool_sidecar.engines.registry import EngineRegistry
from kvpool_sidecar.engines.server import EngineServer
from kvpool_sidecar.fetch.fetcher import Fetcher
from kvpool_sidecar.hand_over.departure import Departure
from kvpool_sidecar.hand_over.taker import Taker
from kvpool_sidecar.lifecycle import PoolLifecycle
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.peers.client import PeerClient
from kvpool_sidecar.peers.service import PeerService
from kvpool_sidecar.peers.source import PeerSource
from kvpool_sidecar.settings import Settings
from kvpool_sidecar.shortages import Shortages
from kvpool_sidecar.storage.cgroups import Cgroups
from kvpool_sidecar.storage.pool_file import PoolFile
from kvpool_sidecar.transport.nixl import NixlTransport
from kvpool_sidecar.transport.rdma import rdma_notice

_ALLOCATION_RETRY_SECONDS = 5.0


class Sidecar:
    def __init__(self, settings: Settings, token: Token) -> None:
        self.settings, self.token = settings, token
        file = PoolFile(Path(settings.pool_dir), settings.size, settings.memory_file)
        pool, counters = LocalPool(has_disk=settings.disk is not None), StatCounters()
        self._pool, self._counters = pool, counters
        self._lifecycle = PoolLifecycle(file, pool, settings.socket)
        self._engines = EngineRegistry(self._lifecycle)
        self._transport = NixlTransport(settings, file, token)
        self._directory = DirectoryClient(token, counters)
        disk_store, self._disk_health = DiskStore(pool), Health(settings.disk.folder if settings.disk else "")
        self._reporter = Reporter(
            pool,
            self._directory,
            counters,
            disk=disk_store,
            status=self.status,
            group=lambda: self._transport.group,
            fingerprint=lambda: self._engines.fingerprint,
        )
        self._peers = PeerClient(token)
        source = PeerSource(self._directory, self._peers, self._transport, counters)
        disk_source, self._disk = None, None
        if settings.disk:
            disk_source = DiskSource(pool, file, disk_store, self._disk_health, source)
            self._disk = DiskWorker(
                settings.disk,
                token,
                pool=pool,
                file=file,
                store=disk_store,
                health=self._disk_health,
                source=disk_source,
                engines=self._engines,
                directory=self._directory,
                reporter=self._reporter,
            )
        self._fetcher = fetcher = Fetcher(pool, disk_source or source, counters)
        taker = Taker(pool, self._engines, source, fetcher, self._reporter)
        self.peer_service = PeerService(
            pool,
            self._transport,
            counters,
            token=token,
            address=settings.listen,
            take_over=taker.answer,
            disk=disk_source,
        )
        self.departure = Departure(
            settings, pool, self._engines, self._directory, self._peers, self._reporter, self._disk
        )
        services = Services(pool, fetcher, self._directory, self._reporter, counters, self._disk, disk_store)
        self._engine_server = EngineServer(file, self._engines, services)
        self._has_served = False
        # Only as a container's first process does the supervisor have a cgroup to itself.
        self._shortages = Shortages(Cgroups(), owns_cgroup=os.getppid() == 1)

    def start(self, engine_listener: socket.socket) -> None:
        start_vital_thread("pool", self._allocate_then_share)
        start_vital_thread("engines", lambda: self._engine_server.serve(engine_listener))
        start_vital_thread("reporter", lambda: self._reporter.run(self.settings.metaservers))

    def keep_up(self) -> None:
        """End the leases of readers that took too long, of writers that are dead, and of agents that are gone."""
        self._pool.expire_reads(time.monotonic())
        self._engines.end_dead_writes()
        self.peer_service.end_stale_leases()
        self._fetcher.keep_up()
        self._peers.keep_only(self._directory.roster)
        self._shortages.observe(time.monotonic())

    def leave(self, *, stopped_at: float) -> None:
        """Leave the directory, and let peers finish reading. A hand-over's overtime comes out of their time."""
        self._reporter.leave()
        overtime = max(0.0, time.monotonic() - max(stopped_at, self.departure.deadline))
        self.peer_service.drain(deadlines.DRAIN - overtime)

    def close(self) -> None:
        self._engines.close()  # first, so that no reset comes after the disk has closed
        if self._disk:
            self._disk.close()

    def reset(self) -> bool:
        """Return False if the sidecar is starting or stopping."""
        if not self._engines.reset_pool():
            return False
        if self._disk:
            self._disk.record_reset(deadlines.REMOTE_CALL)
        logging.info("Emptied the pool, as asked through the admin API.")
        return True

    def unready(self) -> str | None:
        if not self._lifecycle.allocated:
            return self._lifecycle.memory_trouble or "Allocating the pool."
        # Sharing gets one try first. It is no condition, since local hits need none of it.
        transport_tried = self._transport.agent is not None or self._transport.trouble is not None
        if not self.settings.metaservers or (transport_tried and self._reporter.has_tried):
            self._has_served = True
        return None if self._has_served else "Starting to share."

    def readings(self) -> metrics.Readings:
        agent, hand_over = self._transport.agent, self.departure.record
        return metrics.Readings(
            self._pool.usage(),
            self._counters,
            engines=self._engines.count,
            allocated=self._lifecycle.allocated,
            joined=self._directory.joined,
            network=agent.network if agent else None,
            handed_over=hand_over.handed_over if hand_over else 0,
            disk=self._disk.status() if self._disk else Disk(),
            disk_health=self._disk_health,
        )

    def status(self) -> MemberStatus:
        readings, identity = self.readings(), self._engines.identity
        troubles = {
            "memory": self._lifecycle.memory_trouble or self._shortages.of_memory,
            "throttled": self._shortages.of_cpu,
            "transport": self._transport.trouble,
            "rdmaUnused": rdma_notice(os.environ, readings.network),
            "engineRefused": self._engines.refusal,
            "disk": self._disk_health.describe(),
            "diskWriteRate": self._disk_health.describe_holding_back(),
        }
        engines_role = Role(identity.role) if identity and identity.role in list(Role) else Role.MIXED
        return MemberStatus(
            **dict(metrics.occupancy(readings)),
            stats=metrics.stats(readings),
            name=self.settings.name,
            address=str(self.settings.advertised),
            role=self.settings.role or engines_role,
            fingerprint=identity.fingerprint if identity else "",
            fingerprint_parts=identity.parts if identity else {},
            engines=readings.engines,
            transport=readings.network or "none",
            unreachable_peers=self._peers.unreachable(),
            notices=read_notices(self.settings.socket) | {kind: text for kind, text in troubles.items() if text},
            hand_over=self.departure.record,
        )

    def _allocate_then_share(self) -> None:
        while not self._lifecycle.allocate():
            time.sleep(_ALLOCATION_RETRY_SECONDS)
        logging.info(
            "Serving a pool of %d MiB on %s; admin API on http://%s.",
            self._lifecycle.file.size >> 20,
            self.settings.socket,
            self.settings.admin,
        )
        self._pool.changed.set()  # so that the metaserver hears of it soon
        if self._disk:
            self._disk.start()
        if self.settings.metaservers:
            self._transport.run()
