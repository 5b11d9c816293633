"""The public client in the place of an engine."""

import numpy as np

import kvpool
from harness.support import bytes_of, eventually, hashes_of

BLOCK_BYTES = 1 << 16


def attach(sidecar, fingerprint="model"):
    return kvpool.connect(sidecar.socket, fingerprint=fingerprint, block_bytes=BLOCK_BYTES)


def save(engine, name, count):
    hashes = hashes_of(name, count)
    eventually(lambda: engine.save(hashes, bytes_of(hashes, BLOCK_BYTES)) == count)


def load(engine, name, count):
    return engine.load(hashes_of(name, count), np.empty(count * BLOCK_BYTES, np.uint8))


def share(metaserver, saver, loader):
    """On an empty pool, make 10 blocks of which 4 have a second copy: 4 peer hits, 3 local hits and 1 miss."""
    save(saver, "prompt", 10)
    eventually(lambda: metaserver.get("/v1/redundancy")["blocks"] == 10)
    assert (load(loader, "prompt", 4), load(saver, "prompt", 3), load(loader, "another", 1)) == (4, 3, 0)


def disk_flags(folder, write_rate="1Gi"):
    return "--disk-dir", str(folder), "--disk-size", "64Mi", "--disk-write-rate", write_rate


def capped_sidecar(fleet, folder):
    """Its memory holds 63 blocks, and a day's writes are about as many."""
    return fleet.sidecar("--name", "capped", *disk_flags(folder, write_rate="50"), size="4Mi")


def outrun_write_rate(engine):
    """Of 200 blocks, the first 10 then hit on the disk, the last 10 in memory, and 20 others miss."""
    for prompt in range(20):
        save(engine, prompt, 10)
        eventually(engine._session.sync_directory)  # which waits for the disk
    assert [load(engine, prompt, 10) for prompt in (19, 0, 10, 11)] == [10, 10, 0, 0]
