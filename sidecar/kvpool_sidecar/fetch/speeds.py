"""How fast each owner delivers: to size its pieces, and to tell an engine how long a fetch would take.

An owner that is not measured counts as instant, so that it is tried. No I/O, and the caller passes the time.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.speed import Mark, Speed
from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.reports import OwnerMasks, members_in
from kvpool_sidecar.fetch.routes import first_choices
from kvpool_sidecar.fetch.source import Locations

PROBE_SECONDS = 5.0  # between two probes of one owner, at the least

_PIECE_SECONDS = 0.25
_LEAST_PIECE_SECONDS = 0.02  # a piece costs two calls to its owner, whatever its size
_FIRST_PIECE_BYTES = 1 << 20
_FEWEST_BYTES = 256 << 10
_FAR_SLOWER = 4


def _new_speed() -> Speed:
    return Speed(full_amount=16 << 20, full_seconds=0.1)


@dataclass
class _Owner:
    speed: Speed = field(default_factory=_new_speed)
    asked_at: float = -math.inf


class Timing(NamedTuple):
    speed: Speed
    mark: Mark
    mark_of_all: Mark


class OwnerSpeeds:
    """Any thread may call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owners: OrderedDict[Hashable, _Owner] = OrderedDict()  # the least recently asked first
        self._all = _new_speed()  # this pod's own link may be the limit

    def begin(self, owner: Hashable, now: float) -> Timing:
        with self._lock:
            known = self._owners.setdefault(owner, _Owner())
            known.asked_at = now
            self._owners.move_to_end(owner)
            if len(self._owners) > MAX_MEMBERS:
                self._owners.popitem(last=False)
            return Timing(known.speed, known.speed.begin(now), self._all.begin(now))

    def end(self, timing: Timing, size: int, now: float) -> None:
        with self._lock:
            timing.speed.end(timing.mark, size, now)
            self._all.end(timing.mark_of_all, size, now)

    def forget(self, owner: Hashable) -> None:
        """After a failure, which may be due to pieces that were too large for its link."""
        with self._lock:
            self._owners.pop(owner, None)

    def is_due_for_probe(self, owner: Hashable, now: float) -> bool:
        known = self._owners.get(owner)
        return known is None or now - known.asked_at >= PROBE_SECONDS

    def piece_bytes(self, owner: Hashable, *, share: int, beside: Iterable[Hashable], left: int) -> int:
        """Return its `share` of the `left` bytes, unless that would take too long or too short a time.

        An owner that is far slower than one `beside` it gets only what it delivers before that one could have all.
        """
        known = self._owners.get(owner)
        if known is None or not (rate := known.speed.per_second):
            return _FIRST_PIECE_BYTES
        fastest = max((each.speed.per_second for each in map(self._owners.get, beside) if each), default=rate)
        is_far_slower = known.speed.is_measured and fastest > _FAR_SLOWER * rate
        seconds = min(_PIECE_SECONDS, left / fastest / 2) if is_far_slower else _PIECE_SECONDS
        return max(_FEWEST_BYTES, int(min(rate * seconds, max(share, rate * _LEAST_PIECE_SECONDS))))

    def seconds(self, locations: Locations, owners: OwnerMasks, block_bytes: int) -> NDArray[np.float32]:
        """Return how long each row's block would take to come from its owners."""
        if not len(owners):
            return np.zeros(0, np.float32)
        owners = first_choices(owners, locations.peer_disks)
        # Neighbours in a chain mostly have the same owners.
        starts = np.flatnonzero(np.append(True, (owners[1:] != owners[:-1]).any(1)))
        rates = [self._joint_rate(map(locations.identity, members_in(owners[start]))) for start in starts]
        seconds = np.array([block_bytes / rate for rate in rates], np.float32)
        return seconds.repeat(np.diff(starts, append=len(owners)))

    def _joint_rate(self, owners: Iterable[Hashable]) -> float:
        rates = []
        for known in map(self._owners.get, owners):
            if known is None or not known.speed.is_measured:
                return math.inf
            rates.append(known.speed.per_second)
        return min(sum(rates), max([self._all.per_second, *rates])) or math.inf
