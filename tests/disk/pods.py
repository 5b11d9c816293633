"""Sidecars with small memories over a disk, each with an engine. Every load checks its bytes."""

import uuid
from contextlib import closing

from harness.support import eventually
from kvpool.protocol.layout import size_for
from kvpool_sidecar.disk.format import disk_size_for
from tests.live.faults.parts import BLOCK, Engine, keys_of

SLOTS, ROWS, LENGTH = 64, 512, 8


def prompts(name, count):
    return [keys_of(f"{name}/{number}", LENGTH) for number in range(count)]


class Pod:
    def __init__(self, sidecar, engine):
        self.sidecar, self.engine = sidecar, engine

    def save(self, chains):
        for chain in chains:
            assert self.engine.save(chain) == len(chain)
            self.engine.sync_directory()  # which also waits for the disk

    def push_out(self):
        """Leave nothing in memory that was there."""
        self.save(prompts(uuid.uuid4(), SLOTS // LENGTH))

    def whole(self, chains):
        """Return how many of them load in full."""
        return sum(self.load(chain) == len(chain) for chain in chains)

    def load(self, chain):
        count = self.engine.load(chain)
        self.engine.sync_directory()
        return count

    @property
    def status(self):
        return self.sidecar.get("/v1/status")

    @property
    def stats(self):
        return self.status["stats"]

    @property
    def disk(self):
        return self.sidecar.get("/v1/classes")["disk"]

    @property
    def trouble(self):
        return self.status["notices"].get("disk", "")

    def stop(self):
        self.engine.close()
        assert self.sidecar.stop(40) == 0

    def kill(self):
        self.sidecar.kill()
        self.engine.close()


class Pods:
    def __init__(self, fleet, volume, stack):
        self.fleet, self.volume, self._stack = fleet, volume, stack

    def start(self, *flags, **options):
        return self.start_many(1, *flags, **options)[0]

    def start_many(self, count, *flags, volume=None, rows=ROWS, rate="1Gi"):
        disk = (
            ["--disk-dir", str(volume or self.volume), "--disk-size", str(disk_size_for(rows, BLOCK))] if rows else []
        )
        disk += ["--disk-write-rate", rate] if rows else []
        sidecars = [self.fleet.sidecar(*disk, *flags, size=size_for(SLOTS, BLOCK)) for _ in range(count)]
        self.fleet.wait_ready()
        return [Pod(sidecar, self.attach(sidecar)) for sidecar in sidecars]

    def attach(self, sidecar, **options):
        engine = self._stack.enter_context(closing(Engine(sidecar.socket, **options)))
        eventually(lambda: engine.attachment.connection, 60)
        return engine

    def files(self):
        return sorted(self.volume.glob("*/*.blocks"))

    def bytes_used(self):
        return sum(path.stat().st_size for path in self.files())
