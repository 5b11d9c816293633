"""Execute a plan in host memory, for an engine on a CPU. Needs numpy alone.

numpy releases the interpreter's lock while it copies, but must win it back after each call, against an engine that is
busy. So copies that are evenly spaced at both ends, as a block's layers are, go in one call.
"""

import ctypes
from collections.abc import Iterator

import numpy as np

from kvpool.engine.copies.plan import Addresses, Plan
from kvpool.protocol.layout import Bytes

# numpy makes arrays from offsets into a buffer, so this one spans every address. Address 0 would count as no buffer.
_ORIGIN = 1
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_ORIGIN))


def execute(plan: Plan) -> None:
    """The caller keeps all the memory that `plan` names mapped."""
    for first, end in even_runs(plan):
        size = int(plan.sizes[first])
        _rows(plan.destinations[first:end], size)[...] = _rows(plan.sources[first:end], size)


def even_runs(plan: Plan) -> Iterator[tuple[int, int]]:
    """Split the plan into (first, end) ranges of copies that have one size, and one spacing at each end."""
    count = len(plan.sizes)
    resized = np.zeros(count, bool)
    resized[1:] = plan.sizes[1:] != plan.sizes[:-1]
    respaced = np.zeros(count, bool)
    respaced[2:] = (np.diff(plan.sources, 2) != 0) | (np.diff(plan.destinations, 2) != 0)
    first = 0
    for at in np.flatnonzero(resized | respaced).tolist():
        if resized[at] or at > first + 1:  # a run's second copy sets its spacing
            yield first, at
            first = at
    if count:
        yield first, count


def _rows(addresses: Addresses, size: int) -> Bytes:
    start = int(addresses[0])
    spacing = int(addresses[1]) - start if len(addresses) > 1 else size
    return np.ndarray((len(addresses), size), np.uint8, _MEMORY, start - _ORIGIN, (spacing, 1))
