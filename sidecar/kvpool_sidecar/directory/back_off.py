"""How long a sidecar waits before it tries the metaserver again. The caller passes the time.

All sidecars lose a metaserver at the same moment. So the waits are random, which spreads their return, and they grow,
which leaves a struggling metaserver time for those that are already back.
"""

import math
import random

FIRST_SECONDS, LONGEST_SECONDS = 0.25, 4.0
CALM_SECONDS = 15.0  # without a failure. Joining is not enough, since it is the listing that may be too much.


class BackOff:
    def __init__(self) -> None:
        self._most, self._failed_at = FIRST_SECONDS, -math.inf

    def after_failure(self, now: float) -> float:
        was_calm = now - self._failed_at > CALM_SECONDS
        self._most = FIRST_SECONDS if was_calm else min(2 * self._most, LONGEST_SECONDS)
        self._failed_at = now
        return random.uniform(self._most / 4, self._most)
