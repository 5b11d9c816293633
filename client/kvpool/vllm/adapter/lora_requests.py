"""Apply the rules of `loras` to vLLM's requests and to its own prefix cache.

The ranks report the adapters that they load after each step. A server loads one by `add_lora` with no step following,
and its first request should hit, so the ranks are also asked after each such call.
"""

import weakref
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvpool.engine.scheduler.loras import Lora, LoraBlocks, Loras, LoraUse
from kvpool.vllm.adapter.lora_ranks import TAKE_REPORTS
from kvpool.vllm.adapter.salting import set_apart
from kvpool.vllm.adapter.scheduler_hooks import SchedulerHooks
from kvpool.vllm.adapter.wrapping import Wrapper, scheduler_of_core


class LoraRequests:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheManager,
        hooks: SchedulerHooks,
        *,
        ranks: int,
        void_saves: Callable[[LoraBlocks], None],
    ) -> None:
        self._hooks = hooks
        self._uses: weakref.WeakKeyDictionary[Request, LoraUse] = weakref.WeakKeyDictionary()
        # vLLM also caches what an adapter's encoder made of an image, by the adapter's name and path.
        in_encoder = config.lora_config and config.lora_config.enable_tower_connector_lora
        self.loras = Loras(ranks=ranks, void_saves=void_saves, try_evict=None if in_encoder else self._try_evict)
        if config.lora_config:
            _wrapper.route(["add_lora"], cache, self)

    def add_lora(self, core: EngineCore, add: Callable[..., Any], *args: Any, **named: Any) -> Any:
        added = add(*args, **named)
        for reports in core.model_executor.collective_rpc(TAKE_REPORTS):
            self.loras.note_loads(reports)
        return added

    def admit(self, request: Request) -> bool:
        """Call this before vLLM has looked `request` up. Return False if it was set apart."""
        if (named := request.lora_request) is None:
            return True
        lora = Lora(named.lora_int_id, named.lora_name, named.lora_path)
        use = self.loras.admit(lora)
        if use is None:
            set_apart(request, self.loras.salt_apart(lora, request.cache_salt))
        else:
            self._uses[request] = use
        return use is not None

    def use_of(self, request: Request) -> LoraUse | None:
        return self._uses.get(request)

    def origin_of(self, request: Request, model_origin: str | None) -> str | None:
        """Return the name of what computes this request, if that is known."""
        if request.lora_request is None:
            return model_origin
        use = self.use_of(request)
        return use.origin(model_origin) if use else None

    def _try_evict(self, blocks: LoraBlocks) -> bool:
        """A hash does not tell whose block it is, so all go that no request holds. The pool has the others' blocks."""
        scheduler = self._hooks.scheduler
        assert scheduler is not None
        # These include finished requests whose blocks NIXL still holds.
        if any(use.blocks is blocks for use in map(self.use_of, scheduler.requests.values()) if use):
            return False
        cache = scheduler.kv_cache_manager
        tables = (table for name in scheduler.requests for table in cache.coordinator.get_blocks(name))
        held = {block.block_id for table in tables for block in table}
        cache.evict_blocks({block.block_id for block in cache.block_pool.blocks if not block.is_null} - held)
        return True


_wrapper: Wrapper[LoraRequests] = Wrapper(EngineCore, scheduler_of_core)
