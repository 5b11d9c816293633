"""Put the samples of many sidecars in one order. It matters, since a block hits only once it has been saved."""

from collections.abc import Sequence

import numpy as np

from kvpool_common.api.uses import CALL, Uses

NO_USES = Uses(np.empty(0, CALL), np.empty(0, np.uint64), 0)

_DELAY_SECONDS = 0.1
_DRIFT_SECONDS = 0.0005  # between two samples of one sidecar, at the most


class MemberClock:
    """The sample that was on its way for the least time shows how far a sidecar's clock is off, plus that time.

    Clocks that are kept in step differ by less than such times do, so a small difference is taken for none.
    """

    def __init__(self) -> None:
        self._offset = np.inf

    def translate(self, uses: Uses, *, sent_at: float, now: float) -> Uses:
        self._offset = min(now - sent_at, self._offset + _DRIFT_SECONDS)
        calls = uses.calls.copy()
        calls["at"] = np.minimum(calls["at"], sent_at) + (0 if 0 <= self._offset <= _DELAY_SECONDS else self._offset)
        return uses._replace(calls=calls)


def merge(parts: Sequence[Uses]) -> Uses:
    """Return them in the order of time, at the highest of their levels."""
    parts = [part for part in parts if len(part.calls)] or [NO_USES]
    level = max(part.level for part in parts)
    parts = [part.at_level(level) for part in parts]
    calls = np.frombuffer(b"".join(part.calls.tobytes() for part in parts), CALL)  # quicker than numpy, by fields
    uses = Uses(calls, np.concatenate([part.hashes for part in parts]), level)
    order = calls["at"].argsort(kind="stable")
    ordered = uses._replace(calls=calls[order])
    moved_by = (uses.starts()[order] - ordered.starts()).repeat(ordered.calls["sampled"])
    return ordered._replace(hashes=uses.hashes[np.arange(len(moved_by)) + moved_by])


def split(uses: Uses, *, at: float, most_later: int | None = None) -> tuple[Uses, Uses]:
    """Part ordered uses at this time, or so much later that at most `most_later` hashes and calls follow."""
    starts = np.append(uses.starts(), len(uses.hashes))
    call = int(uses.calls["at"].searchsorted(at))
    if most_later is not None:
        call = max(call, int(starts.searchsorted(len(uses.hashes) - most_later)), len(uses.calls) - most_later)
    first = starts[call]
    return (
        Uses(uses.calls[:call], uses.hashes[:first], uses.level),
        Uses(uses.calls[call:], uses.hashes[first:], uses.level),
    )
