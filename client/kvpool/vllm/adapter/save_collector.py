"""Ask vLLM which blocks are worth saving, and find the device block that holds each.

vLLM's store handlers know which windows and states a later hit can use, so they choose the keys. The block numbers
that they keep are not trusted: a window's are stale once it has moved on. A block counts only if the request's
present table, or vLLM's own prefix cache, has it under that key.
"""

from collections.abc import Sequence
from types import SimpleNamespace

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import OffloadingConnectorScheduler
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_offload.base import (
    GPULoadStoreSpec,
    OffloadKey,
    PrepareStoreOutput,
    ReqContext,
    StoreTrigger,
    get_offload_group_idx,
)
from vllm.v1.request import Request

from kvpool.engine.scheduler.checkpoints import BlockTables, DecodeCheckpoints, State
from kvpool.engine.scheduler.manager import PoolManager, TrackedRequest
from kvpool.engine.scheduler.saves import DeviceBlock, Save
from kvpool.engine.scheduler.search import head_first
from kvpool.vllm.adapter.scheduler_hooks import evict_after

_NULL_BLOCK = 0


class SaveCollector:
    """Its `prepare_store` and `add_job` are what vLLM calls a handler's sink."""

    def __init__(
        self, scheduler: OffloadingConnectorScheduler, cache: KVCacheManager, checkpoints: DecodeCheckpoints
    ) -> None:
        self._scheduler, self._cache, self._checkpoints = scheduler, cache, checkpoints
        self._manager: PoolManager = scheduler.manager
        self._block_tokens = {group.group_idx: group.tokens_per_block for group in scheduler.config.kv_group_configs}
        self._asking_for_states = False
        self._saves: list[Save] = []
        self._sound_until: dict[str, int] = {}  # in tokens, for requests that vLLM itself computes wrongly after that

    def of_step(self, step: SchedulerOutput) -> list[Save]:
        for new in step.scheduled_new_reqs:
            self._check_window(new.req_id, new.num_computed_tokens)
        for name, tokens in self._sound_until.items():
            evict_after(self._cache, name, tokens)  # or a later request would hit those blocks, and save them
        states = dict(step.kv_connector_block_state.boundary_state_offloads)  # sibling connectors read it too
        for name, decoded in self._checkpoints.new_states(self._cache.get_block_ids).items():
            states[name] = states.get(name, []) + decoded
        return self._ask(step.num_scheduled_tokens, set(), states)

    def of_finished(self, request: Request, tables: BlockTables) -> list[Save]:
        """Call this while the request still has its blocks."""
        name = request.request_id
        if name in self._sound_until:
            evict_after(self._cache, name, self._sound_until.pop(name))
        return self._ask({}, {name}, {name: self._checkpoints.last_states(request, tables)})

    def prepare_store(self, keys: Sequence[OffloadKey], context: ReqContext) -> PrepareStoreOutput:
        progress = self._manager.requests.get(context.req_id)
        wanted = self._wanted(keys, progress) if progress else []
        if self._asking_for_states:  # only `add_job` says which blocks the handler means
            return PrepareStoreOutput(wanted, None, [])
        if progress and wanted:
            self._add(progress, dict(zip(wanted, self._blocks_in_table(wanted, context), strict=True)))
        return PrepareStoreOutput([], None, [])

    def add_job(
        self, request_id: str, keys: Sequence[OffloadKey], source: GPULoadStoreSpec, *_: object, **__: object
    ) -> None:
        progress, cached = self._manager.requests[request_id], self._cache.block_pool.cached_block_hash_to_block
        in_table = self._blocks_in_table(keys, progress.status.req_context)
        blocks = {
            key: block if block == own or cached.contain(key, block) else _NULL_BLOCK
            for key, block, own in zip(keys, source.block_ids.tolist(), in_table, strict=True)
        }
        save = self._add(progress, blocks)
        save.is_state = True
        save.checkpoint = self._checkpoints.mark(keys, progress.status.req_context, progress.chain.name)

    def _check_window(self, request_id: str, start: int) -> None:
        """After a pull, vLLM steps back one token. If the window began at a block's edge, it reads a null block."""
        progress, coordinator = self._manager.requests.get(request_id), self._cache.coordinator
        if progress is None or not progress.handover.decode_side or progress.status.req.replay_start:
            return
        tables = coordinator.get_blocks(request_id)
        for group in self._scheduler.config.kv_group_configs:
            if group.sliding_window_size_in_chunks is None or group.requires_cow_source:
                continue
            window_start = coordinator.single_type_managers[group.group_idx].get_num_skipped_tokens(start)
            if tables[group.group_idx][window_start // group.tokens_per_block].is_null:
                self._sound_until[request_id] = start
                progress.save_limit = start if progress.save_limit is None else min(start, progress.save_limit)

    def _ask(self, scheduled: dict[str, int], finished: set[str], states: dict[str, list[State]]) -> list[Save]:
        if self._manager.retired:
            return []
        live_states = {name: each for name, each in states.items() if name in self._manager.requests}
        step = SimpleNamespace(
            num_scheduled_tokens=scheduled,
            finished_req_ids=finished,
            kv_connector_block_state=SimpleNamespace(boundary_state_offloads=live_states),
        )
        for trigger, handler in self._scheduler._store_handlers.items():
            self._asking_for_states = trigger is StoreTrigger.ON_HANDOFF
            handler.build_store_jobs(step, self._scheduler._req_status, self)
        saves, self._saves = self._saves, []
        return saves

    def _wanted(self, keys: Sequence[OffloadKey], progress: TrackedRequest) -> list[OffloadKey]:
        pool, position = self._manager.pool, progress.status.req_context.get_offload_key_position
        own = progress.handover.own_part(keys, progress.status, pool.session.pool_info.decode_share if pool else None)
        return [key for key in own if progress.save_limit is None or position(key) <= progress.save_limit]

    def _blocks_in_table(self, keys: Sequence[OffloadKey], context: ReqContext) -> list[int]:
        tables, blocks = self._cache.coordinator.get_blocks(context.req_id), []
        for key in keys:
            group = get_offload_group_idx(key)
            column = (context.get_offload_key_position(key) - 1) // self._block_tokens[group]
            blocks.append(tables[group][column].block_id if column < len(tables[group]) else _NULL_BLOCK)
        return blocks

    def _add(self, progress: TrackedRequest, blocks: dict[OffloadKey, int]) -> Save:
        save, position = Save(progress.chain, {}), progress.status.req_context.get_offload_key_position
        for key in head_first(list(blocks), progress.status):
            if blocks[key] == _NULL_BLOCK:
                save.lost.append(key)
            else:
                save.sources[key] = DeviceBlock(position(key), blocks[key])
        self._saves.append(save)
        return save
