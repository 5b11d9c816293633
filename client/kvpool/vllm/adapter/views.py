"""Show vLLM's cache groups and requests as the plain views that `kvpool.engine.scheduler` works on.

vLLM's offload keys are that package's block keys, byte for byte, so they pass either way as they are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.request import Request

from kvpool.engine.scheduler.view import BlockKey, CacheGroup, CacheView


def cache_view(config: Any, *, lookahead_tokens: int, state_settings: Callable[[Any], Any]) -> CacheView:
    """`config` is the offloading scheduler's. `state_settings` finds the settings of a recurrent group there."""
    assert config.blocks_per_chunk == 1, "A slot holds one block, so vLLM's chunks must be blocks."
    return CacheView(
        groups=tuple(_cache_group(group, state_settings) for group in config.kv_group_configs),
        hash_tokens=config.tokens_per_hash,
        hash_lookahead_tokens=lookahead_tokens,
        has_partial_tails=config.supports_partial_tail,
        retention_interval=config.retention_interval,
    )


def _cache_group(group: Any, state_settings: Callable[[Any], Any]) -> CacheGroup:
    return CacheGroup(
        number=group.group_idx,
        block_tokens=group.tokens_per_block,
        blocks_to_load=None if group.sliding_window_size_in_chunks is None else group.load_window_size_in_chunks,
        is_sliding_window=issubclass(group.manager_cls, SlidingWindowManager),
        is_recurrent=group.requires_cow_source,
        draft_tokens=state_settings(group).num_speculative_blocks if group.requires_cow_source else 0,
    )


def prefills(scheduler: Scheduler, step: SchedulerOutput) -> Iterator[range]:
    """Yield the tokens of each request that does more than decode, in the step that is being scheduled."""
    for name, count in step.num_scheduled_tokens.items():
        if count > 1 and name not in step.scheduled_spec_decode_tokens:
            start = scheduler.requests[name].num_computed_tokens
            yield range(start, start + count)


def cached_tokens(scheduler: Scheduler, request: Request) -> int:
    """Return how many of a waiting request's tokens the device has, in whole blocks. Changes nothing."""
    coordinator = scheduler.kv_cache_manager.coordinator
    _, tokens, _ = coordinator.find_longest_cache_hit(request.block_hashes, request.num_tokens - 1)
    return int(tokens - tokens % scheduler.block_size)


class VllmRequestView(ABC):
    """A `RequestView` of what the offloading connector keeps for a request."""

    def __init__(self, status: Any, cache: CacheView) -> None:
        self.request_id: str = status.req.request_id
        self.cache = cache
        self._status, self._request = status, status.req
        self._group_states: dict[int, Any] = {
            group.number: state for group, state in zip(cache.groups, status.group_states, strict=True)
        }

    @property
    def num_tokens(self) -> int:
        return int(self._request.num_tokens)

    @property
    def num_prompt_tokens(self) -> int:
        return int(self._request.num_prompt_tokens)

    @property
    def num_settled_tokens(self) -> int:
        return int(self._request.num_computed_tokens - self._request.num_in_flight_tokens)

    @property
    def block_hashes(self) -> Sequence[bytes]:
        return cast("Sequence[bytes]", self._request.block_hashes)

    @property
    def load_failed(self) -> bool:
        return bool(self._status.load_failed)

    @property
    def partial_tail_end(self) -> int | None:
        return cast("int | None", self._status.partial_tail_boundary)

    @property
    @abstractmethod
    def position(self) -> Callable[[BlockKey], int]: ...

    @abstractmethod
    def update_keys(self) -> None: ...

    def keys(self, group: int, first: int, end: int | None = None) -> list[BlockKey]:
        return list(self._group_states[group].offload_keys[first:end])

    def partial_tail_key(self, group: int, end: int) -> BlockKey:
        return cast("BlockKey", self._status.register_boundary_key(group, end))
