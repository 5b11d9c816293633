"""Share one READ out among several connections. No I/O."""

import itertools
import threading
from collections.abc import Callable

import numpy as np

from kvpool_sidecar.transport.base import Spans

_SMALLEST_SHARE_BYTES = 1 << 20


def share_out(spans: Spans, most: int) -> list[Spans]:
    """Cut the spans into shares of equal size: `most` of them, or fewer where they would be small."""
    ends = spans[2].cumsum()
    starts, total = ends - spans[2], int(spans[2].sum())
    count = min(most, total // _SMALLEST_SHARE_BYTES)
    if count < 2:
        return [spans]
    shares = []
    for low, high in itertools.pairwise(total * number // count for number in range(count + 1)):
        inside = (ends > low) & (starts < high)
        first, last = np.maximum(starts[inside], low), np.minimum(ends[inside], high)
        shares.append(np.vstack([spans[:2, inside] + (first - starts[inside]), last - first]))
    return shares


def after_all(count: int, on_end: Callable[[str | None], None]) -> Callable[[str | None], None]:
    """Return what each of `count` shares calls with its error. One that fails does not stop the others' writing."""
    errors: list[str | None] = []
    lock = threading.Lock()

    def on_share_end(error: str | None) -> None:
        with lock:
            errors.append(error)
            if len(errors) == count:
                on_end(next(filter(None, errors), None))

    return on_share_end
