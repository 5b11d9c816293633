"""What the run and its load share: the one right content of each block, and counters that outlive a kill -9."""

import numpy as np

FINGERPRINT = "chaos"
BLOCK_BYTES = 64 << 10
THREADS = 3
DEADLINE_SECONDS = 5.0

_ODD_WORDS = np.random.default_rng(0).integers(1 << 63, size=BLOCK_BYTES // 8, dtype=np.uint64) | 1
_COUNTERS = ("calls", "loaded", "loaded_foreign", "wrong", "late", "raised", "longest_ms", "chains", "resting")
_ROW = np.dtype([("rest", "i8"), ("freezes", "i8"), *((name, "i8", THREADS) for name in _COUNTERS)])


def content(keys):
    """Each word depends on its place and on the key, so a torn, shifted or foreign block shows."""
    return (keys[:, :1] * _ODD_WORDS + keys[:, 1:]).view(np.uint8)


def open_board(path, clients=None):
    """A row for each client. The run writes `rest` and `freezes` (odd while frozen); each thread, its own counters."""
    return np.memmap(path, _ROW, "w+" if clients else "r+", shape=clients)
