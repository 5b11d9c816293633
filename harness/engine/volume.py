"""A folder that sidecars share as their disk, and a look into its files, which takes no lock."""

import numpy as np

from kvpool.protocol.layout import PAGE_BYTES
from kvpool_sidecar.disk.format import RECORD, Seal, Secret, disk_size_for, pages_for


def disk_flags(volume, *, blocks, block_bytes):
    """The default write rate, three times the size a day, would soon hold so small a disk back."""
    size = disk_size_for(blocks, block_bytes)
    return ["--disk-dir", str(volume), "--disk-size", str(size), "--disk-write-rate", "1Gi"]


def blocks_on(volume):
    """Return the key and the bytes of each block that a new sidecar with no token could read there."""
    return [block for path in volume.glob("*/*.blocks") for block in _blocks_in(path)]


def _blocks_in(path):
    data = path.read_bytes()
    seal, state = Seal.from_header(Secret(""), path.name.partition(".")[0], data[:PAGE_BYTES])
    geometry, pages = seal.geometry, range(pages_for(state.rows))
    table = b"".join(seal.records_in(number, data[(1 + number) * PAGE_BYTES :][:PAGE_BYTES]) for number in pages)
    records = np.frombuffer(table, RECORD)[: state.rows]
    rows = np.flatnonzero(records["used_at"])
    slots = np.frombuffer(data, np.uint8, offset=geometry.offset_of(0)).reshape(-1, geometry.slot_bytes)
    keys, blocks = records["key"][rows], np.empty((len(rows), geometry.block_bytes), np.uint8)
    genuine = seal.decrypt(keys, slots[rows], blocks, np.arange(len(rows)))
    return [(key.tobytes(), block) for key, block in zip(keys[genuine], blocks[genuine], strict=True)]
