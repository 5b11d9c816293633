"""In 0.34 the offloading scheduler makes its store jobs itself, and no hook tells a rank that the engine is ready.

`collector` takes over the saves, and `handshake` carries the ranks' reports past NIXL's.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheSpec
from vllm.v1.kv_offload.base import CanonicalKVCaches
from vllm.v1.request import Request

from kvpool.engine.scheduler.view import BlockKey, CacheView, block_key
from kvpool.engine.stand_down import Unsupported
from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.adapter.pages import RankReport
from kvpool.vllm.adapter.scheduler_hooks import SchedulerHooks
from kvpool.vllm.adapter.views import VllmRequestView, cache_view
from kvpool.vllm.adapter.worker import PoolWorker
from kvpool.vllm.releases.v0_34 import handshake
from kvpool.vllm.releases.v0_34.collector import Collector
from kvpool.vllm.releases.v0_34.config import Reader
from kvpool.vllm.releases.v0_35 import connector as newer


class RequestView(newer.RequestView):
    def partial_tail_key(self, group: int, end: int) -> BlockKey:
        key = block_key(self.block_hashes[end // self.cache.hash_tokens - 1], group)
        self._status.req_context.set_offload_key_position(key, end)
        return key


class Hooks(SchedulerHooks):
    def recount_queued_tokens(self, scheduler: Any, request: Request) -> None:
        """The scheduler keeps no such count."""


class Connector(newer.Connector):
    config_reader: ConfigReader = Reader()
    view_class: type[VllmRequestView] = RequestView
    hooks_class: type[SchedulerHooks] = Hooks
    collector_class = Collector

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        handshake.install()

    # In each rank

    def get_handshake_metadata(self) -> RankReport:
        self.on_kv_cache_ready()  # the engine asks for this once it has captured its graphs
        return super().get_handshake_metadata()

    def _make_worker(self, caches: CanonicalKVCaches, tensors: dict[str, torch.Tensor]) -> PoolWorker:
        specs = self.config_reader.layer_specs(self._kv_cache_config)
        for group in self._offloading.groups:
            for name in group.layer_names:
                check_page(name, specs[name], tensors[name], self._kv_cache_config.num_blocks)
        return super()._make_worker(caches, tensors)

    # In the scheduler

    @property
    def job_statuses(self) -> dict[int, Any]:
        return cast("dict[int, Any]", self.scheduler._jobs)

    def describe_cache(self) -> CacheView:
        config, lookahead = self.scheduler.config, self.hash_lookahead_tokens()
        return cache_view(config, lookahead_tokens=lookahead, state_settings=lambda group: group.kv_cache_spec)

    def hash_lookahead_tokens(self) -> int:
        return int(self._vllm_config.num_hash_lookahead_tokens)

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        if any(group.is_recurrent for group in self._cache_view.groups):
            coordinator = kv_cache_manager.coordinator
            coordinator.remove_skipped_blocks = self._saving_states_first(coordinator.remove_skipped_blocks)

    def remove_request(self, request_id: str) -> None:
        del self.scheduler._req_status[request_id]

    def _saving_states_first(self, free_passed_blocks: Callable[..., None]) -> Callable[..., None]:
        """vLLM frees a boundary's state once a later token is settled. With drafts, one step settles both."""
        collector = cast("Collector", self._collector)

        def save_and_free(request_id: str, *args: Any, **named: Any) -> None:
            self._saves.offer_late(collector.of_decoding(request_id))
            free_passed_blocks(request_id, *args, **named)

        return save_and_free


def check_page(layer: str, spec: KVCacheSpec, tensor: torch.Tensor, blocks: int) -> None:
    """vLLM takes a block's bytes for one piece at the start of its page, and does not check that."""
    is_padded = isinstance(spec, AttentionSpec) and spec.page_size_bytes > spec.unpadded_page_size_bytes
    if is_padded and len(tensor) != blocks:  # each of the kernel's smaller blocks then has its share of the padding
        raise Unsupported(
            f"A block of {layer} is not in one piece. Choose an attention back end that takes the whole block size."
        )
