"""`lru`: one class, and the least recently used block goes first. It is the baseline for the others."""

from kvpool_common.policy.base import Policy


class Lru(Policy):
    name = "lru"
    has_spares = False
