"""A histogram of how long something took."""

from kvpool_common.api.model import Model

LIMITS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)  # in seconds
BUCKETS = (*map(str, LIMITS), "+Inf")


class Durations(Model):
    seconds: float = 0.0  # in all
    counts: dict[str, int] = {}  # by the lowest of `BUCKETS` that they do not exceed. Empty ones are left out.
