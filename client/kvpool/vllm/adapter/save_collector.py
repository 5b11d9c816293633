"""Ask vLLM which blocks are worth saving, and find the device block that holds each.

vLLM's store handlers know which windows and states a later hit can use, so they choose the keys. The block numbers
that they keep are not trusted. vLLM offers a window's old blocks again after a reset, when the window has moved on, and
a state whose block it has freed in the same step.

Invariant: a block counts only if the request's present table, or vLLM's own prefix cache, has it under that key.

vLLM has a fault of its own, with or without kvpool, at one prompt length in each block: after a pull by NIXL it
computes the prompt's last token without the first block of its sliding window. Nothing past that token is saved, or
stays in vLLM's prefix cache. The request's own answer remains vLLM's.
"""

from collections.abc import Sequence
from types import SimpleNamespace

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import OffloadingConnectorScheduler
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_offload.base import GPULoadStoreSpec, OffloadKey, PrepareStoreOutput, ReqContext
from vllm.v1.request import Request, RequestStatus

from kvpool.engine.scheduler.checkpoints import DecodeCheckpoints, RecurrentState
from kvpool.engine.scheduler.manager import PoolManager, TrackedRequest
from kvpool.engine.scheduler.saves import Save
from kvpool.engine.scheduler.view import NULL_BLOCK, BlockTables, RequestView, group_of
from kvpool.vllm.adapter.scheduler_hooks import evict_after

ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_REPETITION)


class SaveCollector:
    """Its `prepare_store` and `add_job` are what vLLM calls a handler's sink."""

    def __init__(
        self,
        scheduler: OffloadingConnectorScheduler,
        cache: KVCacheManager,
        manager: PoolManager,
        checkpoints: DecodeCheckpoints,
    ) -> None:
        self._scheduler, self._cache = scheduler, cache
        self._manager, self._checkpoints = manager, checkpoints
        self._block_tokens = {group.group_idx: group.tokens_per_block for group in scheduler.config.kv_group_configs}
        self._asking_for_states = False
        self._saves: list[Save] = []
        self._correct_until: dict[str, int] = {}  # in tokens, for requests that vLLM computes wrongly after that

    def of_step(self, step: SchedulerOutput) -> list[Save]:
        for new in step.scheduled_new_reqs:
            self._check_window(new.req_id, new.num_computed_tokens)
        for name, tokens in self._correct_until.items():
            evict_after(self._cache, name, tokens)  # or a later request would hit those blocks, and save them
        states = dict(step.kv_connector_block_state.boundary_state_offloads)  # sibling connectors read it too
        for name, decoded in self._checkpoints.new_states(self._cache.get_block_ids).items():
            states[name] = states.get(name, []) + decoded
        return self._ask(step.num_scheduled_tokens, set(), states)

    def of_finished(self, request: Request, tables: BlockTables) -> list[Save]:
        """Call this while the request still has its blocks."""
        name = request.request_id
        if name in self._correct_until:
            evict_after(self._cache, name, self._correct_until.pop(name))
        states = self._checkpoints.last_states(name, tables, answered=request.status in ANSWERED)
        return self._ask({}, {name}, {name: states})

    def prepare_store(self, keys: Sequence[OffloadKey], context: ReqContext, **_: object) -> PrepareStoreOutput:
        request = self._manager.requests.get(context.req_id)
        wanted = self._manager.keys_to_save(request, keys) if request else []
        if self._asking_for_states:  # only `add_job` says which blocks the handler means
            return PrepareStoreOutput(wanted, None, [])
        if request and wanted:
            blocks = dict(zip(wanted, self._blocks_in_table(wanted, request.view), strict=True))
            self._saves.append(request.make_save(blocks))
        return PrepareStoreOutput([], None, [])

    def add_job(
        self, request_id: str, keys: Sequence[OffloadKey], source: GPULoadStoreSpec, *_: object, **__: object
    ) -> None:
        self._add_states(self._manager.requests[request_id], keys, source.block_ids.tolist())

    def _add_states(self, request: TrackedRequest, keys: Sequence[OffloadKey], offered: Sequence[int]) -> None:
        cached = self._cache.block_pool.cached_block_hash_to_block
        in_table = self._blocks_in_table(keys, request.view)
        blocks = {
            key: block if block == own or cached.contain(key, block) else NULL_BLOCK
            for key, block, own in zip(keys, offered, in_table, strict=True)
        }
        save = request.make_save(blocks)
        save.is_state = True
        save.checkpoint = self._checkpoints.checkpoint_for(keys[0], request.view, request.saves.name)
        self._saves.append(save)

    def _check_window(self, request_id: str, start: int) -> None:
        """After a pull, vLLM steps back one token. If the window began at a block's edge, it reads a null block."""
        request, coordinator = self._manager.requests.get(request_id), self._cache.coordinator
        if request is None or not request.side.is_decode or self._scheduler._req_status[request_id].req.replay_start:
            return
        tables = coordinator.get_blocks(request_id)
        for group in request.view.cache.groups:
            if group.is_full_attention or group.is_recurrent:
                continue
            window_start = coordinator.single_type_managers[group.number].get_num_skipped_tokens(start)
            if tables[group.number][window_start // group.block_tokens].is_null:
                self._correct_until[request_id] = start
                request.save_nothing_after(start)

    def _ask(
        self, scheduled: dict[str, int], finished: set[str], states: dict[str, list[RecurrentState]]
    ) -> list[Save]:
        if self._manager.retired:
            return []
        live_states = {name: each for name, each in states.items() if name in self._manager.requests}
        step = SimpleNamespace(
            num_scheduled_tokens=scheduled,
            finished_req_ids=finished,
            kv_connector_block_state=SimpleNamespace(boundary_state_offloads=live_states),
        )
        self.run_handlers(step)
        saves, self._saves = self._saves, []
        return saves

    def run_handlers(self, step: SimpleNamespace) -> None:
        for trigger, handler in self._scheduler._store_handlers.items():
            self._asking_for_states = trigger.name == "ON_HANDOFF"
            handler.build_store_jobs(step, self._scheduler._req_status, self)

    def _blocks_in_table(self, keys: Sequence[OffloadKey], request: RequestView) -> list[int]:
        tables, position, blocks = self._cache.coordinator.get_blocks(request.request_id), request.position, []
        for key in keys:
            group = group_of(key)
            column = (position(key) - 1) // self._block_tokens[group]
            blocks.append(tables[group][column].block_id if column < len(tables[group]) else NULL_BLOCK)
        return blocks
