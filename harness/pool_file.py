"""A look into a running sidecar's pool file, which costs its daemon nothing."""

import numpy as np

from kvpool.protocol.layout import Header


def pool_file(sidecar):
    """Return the slot table and the slots."""
    memory = np.memmap(sidecar.pool_dir / "pool", np.uint8, "r")
    header = Header.read(memory)
    return header.table(memory), header.blocks(memory)
