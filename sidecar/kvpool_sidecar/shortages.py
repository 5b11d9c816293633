"""Notice that the sidecar's limits hold it back, which the kernel tells nobody. The caller passes the time."""

import logging
import math
from collections import deque

from kvpool_sidecar.storage.cgroups import Cgroups

SAMPLE_SECONDS = 2
WINDOW_SECONDS = 60
TOLERATED_SECONDS = 3  # of throttling in a window; the NIXL agent's start takes less
SHOWN_SECONDS = 600  # traffic comes in bursts, and a notice that came and went with it would be missed

_THROTTLED = (
    "The sidecar's CPU limit throttles it, which delays lookups and fetches. Raise spec.sidecar.resources.limits.cpu, "
    "and restart the workload."
)
_KILLED = (
    "One of the sidecar's processes was killed for lack of memory. Raise spec.sidecar.resources.limits.memory, and "
    "restart the workload."
)


class Shortages:
    def __init__(self, cgroups: Cgroups, *, owns_cgroup: bool) -> None:
        """In a cgroup that others share, a process that was killed need not be the sidecar's."""
        self._cgroups, self._owns_cgroup = cgroups, owns_cgroup
        self._samples: deque[float] = deque(maxlen=WINDOW_SECONDS // SAMPLE_SECONDS + 1)
        self._kills = 0  # so a daemon also tells of its predecessor's end
        self._seen_at = dict.fromkeys((_THROTTLED, _KILLED), -math.inf)
        self._now = -math.inf

    @property
    def of_cpu(self) -> str | None:
        return self._if_recent(_THROTTLED)

    @property
    def of_memory(self) -> str | None:
        return self._if_recent(_KILLED)

    def observe(self, now: float) -> None:
        if now - self._now < SAMPLE_SECONDS:
            return
        self._now = now
        try:
            throttled, kills = self._cgroups.throttled_seconds(), self._cgroups.oom_kills()
        except (OSError, ValueError):  # out of descriptors, or a sandbox without cgroups
            return
        self._samples.append(throttled)
        if throttled - self._samples[0] > TOLERATED_SECONDS:
            self._note(_THROTTLED)
        if kills > self._kills and self._owns_cgroup:
            self._note(_KILLED)
        self._kills = kills

    def _note(self, shortage: str) -> None:
        if not self._if_recent(shortage):
            logging.warning("%s", shortage)
        self._seen_at[shortage] = self._now

    def _if_recent(self, shortage: str) -> str | None:
        return shortage if self._now < self._seen_at[shortage] + SHOWN_SECONDS else None
