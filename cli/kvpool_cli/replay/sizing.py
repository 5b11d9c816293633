"""From a study's results to what a user writes in a KVPool."""

from kvpool.protocol.layout import size_for
from kvpool_cli.replay.cases import Case
from kvpool_cli.replay.workload import ENGINE_BLOCK_TOKENS
from kvpool_common.api.defaults import DEFAULT_POLICY
from kvpool_common.policy import POLICIES

HIT_RATE_TOLERANCE = 0.01  # hit rates that differ by less are not worth memory or traffic

_MI, _GI = 1 << 20, 1 << 30
_SMALLEST_SPEC_SIZE = 16 * _MI


def spec_size(tokens: int, *, nodes: int, bytes_per_token: int) -> str:
    """Return the size of one pod's pool, rounded up to whole huge pages: of either kind from 1Gi on."""
    slots = -(-tokens // (nodes * ENGINE_BLOCK_TOKENS))
    size = max(size_for(slots, ENGINE_BLOCK_TOKENS * bytes_per_token), _SMALLEST_SPEC_SIZE)
    return f"{-(-size // _GI)}Gi" if size > _GI else f"{-(-size // (2 * _MI)) * 2}Mi"


def cheapest_near_best(cases: list[Case]) -> Case | None:
    """Of the real policies near the best hit rate: the least memory, then the least peer traffic, then the default."""
    real = [case for case in cases if case.policy in POLICIES]
    enough = max((case.outcome.hit_rate for case in real), default=0) - HIT_RATE_TOLERANCE
    return min(
        (case for case in real if case.outcome.hit_rate >= enough),
        key=lambda case: (case.tokens, _fetched_points(case), case.policy != DEFAULT_POLICY),
        default=None,
    )


def _fetched_points(case: Case) -> int:
    """Return the fetches in whole percent of the blocks asked for, so that a small difference is a tie."""
    counters = case.outcome.counters
    return round(100 * counters.fetched / (counters.hits + counters.missed))
