"""Copy blocks between rows of two arrays in host memory, in as few calls as their order allows.

Only `kvpool.connect` copies this way. A plain loop over the runs would be a tenth slower, and no faster than Mooncake.
"""

import numpy as np

from kvpool.protocol.keys import Indices, runs
from kvpool.protocol.layout import PAGE_BYTES, Bytes

_PIECE_BYTES = 256 << 10
_STALLING_BYTES = 32


def copy_rows(target: Bytes, target_rows: Indices, source: Bytes, source_rows: Indices) -> None:
    """Both arrays are contiguous, and the rows exist."""
    if not _memcpy_stalls(target, source):  # one call into numpy beats one for each run
        (target, target_rows), (source, source_rows) = _cut_up(target, target_rows), _cut_up(source, source_rows)
        if (stretch := _stretch(source, source_rows)) is not None:
            target[target_rows] = stretch
            return
        if (stretch := _stretch(target, target_rows)) is not None:
            source.take(source_rows, 0, stretch, mode="clip")  # the default mode copies twice
            return
    for to, start, length in zip(*(column.tolist() for column in runs(target_rows, source_rows)), strict=True):
        np.positive(source[start : start + length], out=target[to : to + length])  # a copy without memcpy


def _cut_up(array: Bytes, rows: Indices) -> tuple[Bytes, Indices]:
    """View long rows as several short ones, which glibc copies a tenth faster."""
    pieces, rest = divmod(array.shape[1], _PIECE_BYTES)
    if rest or pieces < 2:
        return array, rows
    return array.reshape(-1, _PIECE_BYTES), (rows[:, None] * pieces + np.arange(pieces)).ravel()


def _stretch(array: Bytes, rows: Indices) -> Bytes | None:
    """Return the rows as one slice, if they count up by one."""
    first = int(rows[0]) if len(rows) else 0
    counts_up = rows.tobytes() == np.arange(first, first + len(rows)).tobytes()
    return array[first : first + len(rows)] if counts_up else None


def _memcpy_stalls(target: Bytes, source: Bytes) -> bool:
    """On AMD Zen 3, glibc copies such rows at under half speed if the target lies just past the source within a page.

    That is the usual case for a load: slots start a page, and malloc's large buffers start 16 bytes into one.
    """
    if target.shape[1] % PAGE_BYTES:
        return False
    to, start = target.__array_interface__["data"][0], source.__array_interface__["data"][0]
    return bool(0 < (to - start) % PAGE_BYTES < _STALLING_BYTES)
