"""Find how many tokens an id stands for, from each prompt's length and its number of ids.

Some writers give a prompt's partial last block an id, and others do not. So a row fits a range of sizes, and a trace
fits what those ranges have in common. A few hundred rows usually leave one size.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool_cli.replay.trace.rows import NO_BLOCK_IDS, BadTrace, Row

MOONCAKE_BLOCK_TOKENS = 512
BAILIAN_BLOCK_TOKENS = 16

_UNBOUNDED = 2**62  # more than any prompt has
_POWERS_OF_TWO = [2**n for n in range(16)]
_ENOUGH_SIZES = 16  # this many in a row include two round ones
_NEIGHBOURS = 1.05  # sizes within this ratio give nearly the same figures


def has_bailian_fields(rows: list[Row]) -> bool:
    return any(row.fields.parent_chat_id is not None for row in rows)


def block_size(rows: list[Row], *, given: int | None) -> int:
    """Check the size that was given, or return the one that the rows settle."""
    lengths = np.array([row.input_length for row in rows], np.int64)
    counts = np.array([len(row.ids) for row in rows], np.int64)
    if rows and not counts.any():
        raise BadTrace(f"every hash_ids is empty. {NO_BLOCK_IDS}")
    fits = _fits(lengths, counts)
    if not fits.mixed:
        misfit = _first_misfit(rows, given or _best_fit(lengths, counts))
        raise BadTrace(f"{misfit} No block size fits all requests, so correct or remove this one.")
    if given is not None:
        if given not in fits.mixed:
            raise BadTrace(f"{_first_misfit(rows, given)} It fits {_describe(fits.mixed)}: correct --block-tokens.")
        return given
    if has_bailian_fields(rows) and BAILIAN_BLOCK_TOKENS in fits.mixed:
        return BAILIAN_BLOCK_TOKENS
    size = _settled(fits, lengths_differ=len(np.unique(lengths)) > 1)
    if size is None:
        raise BadTrace(f"it fits {_describe(fits.mixed)}. Say how many tokens an id stands for with --block-tokens.")
    return size


class _Fits(NamedTuple):
    """The sizes that fit every row, if a partial last block has an id always, never, or in some rows."""

    always: range
    never: range
    mixed: range


def _fits(lengths: NDArray[np.int64], counts: NDArray[np.int64]) -> _Fits:
    def largest(tokens: NDArray[np.int64], blocks: NDArray[np.int64]) -> int:
        """Return the largest size at which the tokens of each row fill that many blocks."""
        sizes = np.where(blocks > 0, tokens // np.maximum(blocks, 1), _UNBOUNDED)
        return int(sizes.min(initial=_UNBOUNDED))

    def smallest(tokens: NDArray[np.int64], blocks: NDArray[np.int64]) -> int:
        """Return the smallest size at which that many blocks hold the tokens of each row."""
        sizes = np.where(blocks > 0, -(-tokens // np.maximum(blocks, 1)), (tokens > 0) * (_UNBOUNDED + 1))
        return int(sizes.max(initial=1))

    low = smallest(lengths + 1, counts + 1)  # below it, a full block would lack an id
    high = largest(lengths - 1, counts - 1)  # above it, the last id would have no token
    if (counts > lengths).any():
        high = 0
    return _Fits(
        always=range(smallest(lengths, counts), high + 1),
        never=range(low, largest(lengths, counts) + 1),
        mixed=range(low, high + 1),
    )


def _settled(fits: _Fits, *, lengths_differ: bool) -> int | None:
    # One writer treats all partial blocks alike, which rules out sizes that each row alone would allow.
    consistent = [sizes for sizes in (fits.always, fits.never) if sizes]
    if any(MOONCAKE_BLOCK_TOKENS in sizes for sizes in consistent):
        return MOONCAKE_BLOCK_TOKENS
    if size := _only_likely_size(consistent or [fits.mixed]):
        return size
    if MOONCAKE_BLOCK_TOKENS in fits.mixed:
        return MOONCAKE_BLOCK_TOKENS
    # The two ranges meet at a size only if every prompt is whole blocks of it. With several lengths, that is no chance.
    exact = fits.always.start
    has_rival = any(size in fits.mixed for size in _POWERS_OF_TWO if size != exact)
    return exact if exact in fits.always and exact in fits.never and lengths_differ and not has_rival else None


def _only_likely_size(ranges: list[range]) -> int | None:
    """Return the one size that is left, or the one round number among close neighbours."""
    low, high = min(sizes[0] for sizes in ranges), max(sizes[-1] for sizes in ranges)
    if low == high:
        return low
    if high > low * _NEIGHBOURS:
        return None
    round_sizes = {size for sizes in ranges for size in sizes[:_ENOUGH_SIZES] if size % 8 == 0 or size % 10 == 0}
    return round_sizes.pop() if len(round_sizes) == 1 else None


def _best_fit(lengths: NDArray[np.int64], counts: NDArray[np.int64]) -> int:
    """Return the size that most rows fit, so that the error names an odd row and not a sound one."""
    long_rows = np.argsort(counts)[-9:]
    estimates = [max(1, round(lengths[row] / max(counts[row] - 0.5, 1))) for row in long_rows]
    return max(
        [MOONCAKE_BLOCK_TOKENS, *_POWERS_OF_TWO, *estimates],
        key=lambda size: int(np.count_nonzero((lengths // size <= counts) & (counts <= -(-lengths // size)))),
    )


def _first_misfit(rows: list[Row], size: int) -> str:
    row = next(row for row in rows if not row.input_length // size <= len(row.ids) <= -(-row.input_length // size))
    return (
        f"{row.place}: input_length {row.input_length} takes {-(-row.input_length // size)} hash_ids, "
        f"one for each {size} tokens, but there are {len(row.ids)}."
    )


def _describe(sizes: range) -> str:
    if sizes[-1] == _UNBOUNDED:
        return f"blocks of {sizes[0]} tokens or more"
    return f"blocks of {sizes[0]} tokens" if len(sizes) == 1 else f"blocks of {sizes[0]} to {sizes[-1]} tokens"
