"""Crowded engines whose sidecars have small memories, over disks."""

import uuid

from harness.engine.nursery import BLOCK, prompt
from harness.engine.volume import disk_flags
from harness.support import eventually
from kvpool.protocol.layout import size_for

MEMORY_BLOCKS = 128  # the disk works a quarter of that ahead of eviction, so it keeps up with a burst of under 32
_DISK_BLOCKS = 1024
_FILLER_BLOCKS = 12
_CROWDED = {"enable_prefix_caching": True, "max_model_len": (_FILLER_BLOCKS + 1) * BLOCK}


def sidecar_with_disk(fleet, volume, block_bytes):
    flags = disk_flags(volume, blocks=_DISK_BLOCKS, block_bytes=block_bytes)
    return fleet.sidecar(*flags, size=size_for(MEMORY_BLOCKS, block_bytes))


def crowded(device_blocks):
    """Return the options of an engine or a server."""

    def prepare(process):
        process.call("harness.engine.tweaks:always_fetch")

    return _CROWDED | {"num_gpu_blocks_override": device_blocks, "prepare": prepare}


class DiskPod:
    def __init__(self, sidecar, engine, volume):
        self.sidecar, self.engine, self.volume = sidecar, engine, volume
        self._earlier = {}

    def begin(self):
        """Empty the device's cache, the memory and the disk, and count from here."""
        assert self.engine.call("reset_prefix_cache", reset_connector=True)
        self.engine.call("settle")
        self._earlier = self.sidecar.get("/v1/stats")

    def count(self, counter):
        return self.sidecar.get("/v1/stats")[counter] - self._earlier.get(counter, 0)

    def answer_at_once(self, texts, count=16, **options):
        self.engine.call("set_stepping", False)
        requests = [self.engine.submit(text, count, **options) for text in texts]
        self.engine.call("set_stepping", True)
        return [self.engine.collect(request) for request in requests]

    def compute_a_filler(self):
        self.engine.generate(prompt(_FILLER_BLOCKS * BLOCK + 1, uuid.uuid4().hex), 1, transfer={"max_load_tokens": 0})

    def push_out(self):
        """Leave nothing on the device or in memory that was there."""
        for _ in range(MEMORY_BLOCKS // _FILLER_BLOCKS + 1):
            self.compute_a_filler()


def start_pods(fleet, nursery, model, volumes, *, block_bytes, device_blocks, env=None):
    """Return a pod on each volume. They share if the fleet has a metaserver."""
    pods = []
    for volume in volumes:
        sidecar = sidecar_with_disk(fleet, volume, block_bytes)
        engine = nursery.engine(model, sidecar, env=env, wait=False, **crowded(device_blocks))
        pods.append(DiskPod(sidecar, engine, volume))
    fleet.wait_ready()
    for pod in pods:
        pod.engine.end()
        pod.engine.wait_attached(sharing="--metaserver" in pod.sidecar.flags)
        wait_for_disk(pod.sidecar)
        assert pod.sidecar.get("/v1/classes")["blockBytes"] == block_bytes
    return pods


def wait_for_disk(sidecar):
    eventually(lambda: sidecar.get("/v1/classes")["disk"]["capacityBlocks"], seconds=60)
