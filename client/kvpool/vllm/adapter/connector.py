"""The connector's hooks in the scheduler. `rank_connector` has those in the ranks.

At start-up the ranks report their pages, and the scheduler then names the engine's blocks and attaches. No hook raises
or waits because of the sidecar.

A save is ordered in the step that computes its blocks, and vLLM starts its copy in the next one. On the device the
copy follows all work queued so far, so it is right under async scheduling too.
"""

import copy
import dataclasses
import threading
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    TransferJob,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import GPULoadStoreSpec, get_offload_group_idx
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvpool.engine.job_slots import JobSlots
from kvpool.engine.rank_news import RankNews
from kvpool.engine.scheduler.checkpoints import DecodeCheckpoints
from kvpool.engine.scheduler.manager import PoolManager, TrackedRequest
from kvpool.engine.scheduler.prefill_decode import PrefillDecodeSide
from kvpool.engine.scheduler.saves import CopyOrder, SaveQueue
from kvpool.engine.scheduler.search import Match
from kvpool.engine.scheduler.view import CacheView
from kvpool.engine.stand_down import Unsupported, logger, stand_down
from kvpool.protocol import deadlines, notices
from kvpool.protocol.bypass import Bypass
from kvpool.session.session import Session
from kvpool.vllm.adapter import fingerprint, injection, nixl
from kvpool.vllm.adapter.engine_sleep import EngineSleep
from kvpool.vllm.adapter.expert_group import ExpertGroup, shares_experts
from kvpool.vllm.adapter.kv_events import KVEvents, announced_group
from kvpool.vllm.adapter.lora_requests import LoraRequests
from kvpool.vllm.adapter.pages import RankReport
from kvpool.vllm.adapter.rank_connector import RankConnector
from kvpool.vllm.adapter.save_collector import SaveCollector
from kvpool.vllm.adapter.scheduler_hooks import SchedulerHooks
from kvpool.vllm.adapter.views import VllmRequestView, cache_view, cached_tokens, prefills
from kvpool.vllm.settings import FROM_PLUGIN, checkpoints_to_keep

_START_UP_WAIT_SECONDS = 3.0  # for the weights to be read; after that, the engine serves without the pool meanwhile
_REST_SECONDS = 0.001


class _Load(NamedTuple):
    request: TrackedRequest  # which may have finished by the load's end, and another have its id
    blocks: int


class ConnectorAdapter(RankConnector):
    """A release's adapter subclasses this, and names the parts that differ there."""

    view_class: type[VllmRequestView]
    hooks_class: type[SchedulerHooks] = SchedulerHooks
    collector_class: type[SaveCollector] = SaveCollector

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role is KVConnectorRole.WORKER:
            return
        scheduler = self.scheduler
        self._cache_view = self.describe_cache()
        self._saves = SaveQueue(
            ranks=scheduler.config.num_workers, next_job=scheduler._generate_job_id, clock=time.monotonic
        )
        self._manager = scheduler.manager.target = PoolManager(self._saves, time.monotonic)
        self._data_parallel_ranks = _data_parallel_ranks(vllm_config)
        keep = checkpoints_to_keep(self._settings, self._cache_view, self._data_parallel_ranks)
        self._checkpoints = DecodeCheckpoints(self._cache_view, keep=keep)
        self._loads: dict[int, _Load] = {}  # by job
        self._experts = ExpertGroup(vllm_config) if shares_experts(vllm_config) else None
        self._has_met_ranks = False
        # An engine core in a process of its own sleeps after an empty step. One in its caller's process spins, and a
        # copying thread then waits 5 ms for the interpreter's lock after each piece.
        self._steps_without_rest = not envs.VLLM_ENABLE_V1_MULTIPROCESSING
        from_plugin = vllm_config.kv_transfer_config.get_from_extra_config(FROM_PLUGIN, None)
        self._snapshot = from_plugin or fingerprint.snapshot(vllm_config, self.config_reader)

    @classmethod
    def build_config(cls, args: Any, create: Callable[[], VllmConfig]) -> VllmConfig:
        """Return what `create` makes of `args` once this connector is among their connectors."""
        return injection.build_config(args, create, cls, cls.config_reader)

    @property
    def job_statuses(self) -> dict[int, Any]:
        """vLLM's record of the loads under way."""
        return self.scheduler._job_statuses  # type: ignore[no-any-return]

    def describe_cache(self) -> CacheView:
        config = self.scheduler.config
        lookahead = config.num_hash_lookahead_tokens
        return cache_view(config, lookahead_tokens=lookahead, state_settings=lambda group: group.manager_config.params)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], RankReport]) -> None:
        if self._has_met_ranks:  # vLLM asks them again after each sleep, and their pages are the same
            return
        self._has_met_ranks = True
        ranks = sorted(metadata.values(), key=lambda report: report.rank)
        attaching = threading.Thread(target=self._attach, args=(ranks,), name="kvpool-identify", daemon=True)
        attaching.start()
        if self._experts is None:  # who cannot meet before the engine runs
            attaching.join(_START_UP_WAIT_SECONDS)

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._hooks = self.hooks_class(kv_cache_manager, on_cleared=self._note_cleared, on_step_end=self._end_step)
        ranks, void = self.scheduler.config.num_workers, self._saves.void_lora
        self._loras = LoraRequests(self._vllm_config, kv_cache_manager, self._hooks, ranks=ranks, void_saves=void)
        self._sleep = EngineSleep(kv_cache_manager, retire=self._retire)
        self._collector = self.collector_class(self.scheduler, kv_cache_manager, self._manager, self._checkpoints)
        # An engine that loads nothing would only mislead a router.
        group = announced_group(self._vllm_config, self._cache_view) if self._settings.loads else None
        self._events = KVEvents(kv_cache_manager, self._manager, self._cache_view, group) if group else None

    def on_new_request(self, request: Request) -> None:
        if self._hooks.scheduler is None:
            self._retire("The engine's scheduler does not build on vLLM's. Remove --scheduler-cls to use the pool.")
        bypass = Bypass.ENGINE_RETIRED if self._manager.retired else self._set_apart_if_needed(request)
        super().on_new_request(request)
        status = self.scheduler._req_status[request.request_id]
        # The manager applies this limit of the client's: vLLM ends the engine if a partial block lies past it.
        save_limit, status.max_offload_tokens = status.max_offload_tokens, None
        if bypass:
            self._manager.bypassed.add(bypass)
            return
        side = PrefillDecodeSide(request.kv_transfer_params if self._is_beside_nixl() else None)
        tracked = self._manager.track(
            self.view_class(status, self._cache_view), side, save_limit, self._loras.use_of(request)
        )
        if side.is_prefill and self._settings.loads:
            self._manager.await_pull(tracked)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        name, searches = request.request_id, self._searches(request)
        if self._hooks.must_wait(request):
            return None, False
        if searches and not self._manager.search(name, num_computed_tokens, self._match(request, num_computed_tokens)):
            self._hooks.keep_place(self._manager.search_age(name))
            return None, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)  # type: ignore[no-any-return]

    @abstractmethod
    def match(self, status: Any, most_tokens: int | None) -> int:
        """Return how many more tokens vLLM's own matching finds for a request."""

    def may_load(self, request: Request, status: Any) -> bool:
        """A request whose load has failed, or was given up, loads no more."""
        status.load_failed |= self._hooks.has_loaded(request)
        return not (request.skip_reading_external_kv or status.load_failed)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        jobs = self.scheduler._req_status[request.request_id].transfer_jobs
        self._hooks.admit(request, jobs)
        self._manager.end_search(request.request_id, num_external_tokens)
        if tracked := self._manager.requests.get(request.request_id):
            self._checkpoints.admit(tracked.view)
            self._loads |= {job: _Load(tracked, len(self.job_statuses[job].keys)) for job in jobs}

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[Any, int]:
        """Every load is from host memory. vLLM would ask key by key, which costs as much as the lookup."""
        from vllm.v1.metrics.cache_hit_source import CacheHitSource  # late, since a release without it never asks

        return {CacheHitSource.HOST: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        if self._steps_without_rest and not scheduler_output.total_num_scheduled_tokens and self._manager.is_waiting():
            time.sleep(_REST_SECONDS)
        if scheduler := self._hooks.scheduler:
            self._prefetch(scheduler)
            self._manager.prefill.begin_step(scheduler_output, prefills(scheduler, scheduler_output), time.monotonic())
        # Those requests were dealt with as they finished, and their ids may be in use again.
        step = copy.copy(scheduler_output)
        step.finished_req_ids = set()
        meta = super().build_connector_meta(step)
        written, loads_to_flush = self._hooks.end_step(step)
        copies, saves_to_flush = self._saves.step(
            written, self._collector.of_step(step), idle=not self._manager.requests
        )
        if self._events:
            self._events.note_step(step)
        meta.store_jobs = {each.job: self._store_job(each) for each in copies}
        meta.jobs_to_flush |= loads_to_flush | saves_to_flush
        return meta

    def has_pending_push_work(self) -> bool:
        return super().has_pending_push_work() or self._saves.need_steps()

    def reset_cache(self) -> bool | None:
        if self._sleep.is_resetting:
            return True
        self._loads.clear()  # the manager releases their leases
        return super().reset_cache()  # type: ignore[no-any-return]

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._hooks.hide_abandoned_loads(connector_output)
        loads = copy.copy(connector_output)
        if meta := connector_output.kv_connector_worker_meta:
            self._note_news(meta.news)  # again, unless the engine's scheduler has replaced the method that is wrapped
            others = self._saves.take_reports(meta.jobs.completed_jobs, meta.jobs.failed_jobs)
            loads.kv_connector_worker_meta = dataclasses.replace(meta.jobs, completed_jobs=others)
        super().update_connector_output(loads)
        for job in self._loads.keys() - self.job_statuses.keys():
            self._manager.end_load(*self._loads.pop(job))
        for request_id in connector_output.finished_sending or ():  # NIXL's: this connector reports none
            self._manager.note_pulled(request_id)

    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> Any:
        holds_blocks, parameters = super().request_finished_all_groups(request, block_ids)
        self._saves.offer_late(self._collector.of_finished(request, block_ids))
        if self._events:
            self._events.note_finished(request)
        self._forget(request)
        scheduler = self._hooks.scheduler
        if scheduler and self._is_beside_nixl():
            parameters = nixl.parameters_for_puller(request, self._origin_of(request), connectors=scheduler.connector)
        return holds_blocks, parameters

    def _searches(self, request: Request) -> bool:
        tracked = self._manager.requests.get(request.request_id)
        pulls = bool(tracked and tracked.side.will_pull) or not self._settings.loads
        return self.may_load(request, self.scheduler._req_status[request.request_id]) and not pulls

    def _match(self, request: Request, start: int) -> Match:
        def match() -> int:
            """vLLM would put off its answer while another request loads a part of the same prefix."""
            scheduler, status = self.scheduler, self.scheduler._req_status[request.request_id]
            status.num_locally_computed_tokens = start
            loading, scheduler._chunks_being_loaded = scheduler._chunks_being_loaded, None
            hit = self.match(status, self._max_loadable_tokens(request, start))
            scheduler._chunks_being_loaded = loading
            return hit

        return match

    def _prefetch(self, scheduler: Scheduler) -> None:
        for name in self._manager.queued():
            if (request := scheduler.requests.get(name)) and self._searches(request):
                start = cached_tokens(scheduler, request)
                self._manager.prefetch(name, start, self._match(request, start))

    def _end_step(self, step: SchedulerOutput, news: RankNews) -> None:
        self._manager.prefill.end_step(step, time.monotonic())
        self._note_news(news)

    def _note_cleared(self) -> None:
        self._saves.forget_device()
        if self._events:
            self._events.flush()

    def _note_news(self, news: RankNews) -> None:
        if news.retired:
            self._retire("The weights were replaced in the running engine. Restart it.")
        self._loras.loras.note_loads(news.lora_loads)

    def _set_apart_if_needed(self, request: Request) -> Bypass | None:
        if not self._loras.admit(request):
            return Bypass.LORA_CHANGED
        if self._is_beside_nixl() and nixl.set_apart_if_foreign(request, self._origin_of(request)):
            return Bypass.OTHER_ORIGIN
        return None

    def _origin_of(self, request: Request) -> str | None:
        return self._loras.origin_of(request, self._manager.origin)

    def _is_beside_nixl(self) -> bool:
        scheduler = self._hooks.scheduler
        return scheduler is not None and scheduler.connector is not self

    def _forget(self, request: Request) -> None:
        """vLLM would do this in the next step, when a new request may have the same id."""
        scheduler = self.scheduler
        status = scheduler._req_status.get(request.request_id)
        if status is None:
            return
        status.finished_signaled = True
        self._manager.finish(request.request_id)
        self.remove_request(request.request_id)
        for job in status.transfer_jobs:  # its load, which goes on under a name that no client can choose
            name = self.job_statuses[job].req_id = uuid.uuid4().hex
            scheduler._req_status[name] = status

    def remove_request(self, request_id: str) -> None:
        self.scheduler._remove_request(request_id)

    def _store_job(self, order: CopyOrder) -> TransferJob:
        """The ranks take a job's blocks by cache group."""
        assert self._manager.pool is not None
        groups = np.array([get_offload_group_idx(key) for key in order.keys])
        by_group = np.argsort(groups, kind="stable")
        sizes = [int(np.count_nonzero(groups == group.group_idx)) for group in self.scheduler.config.kv_group_configs]
        source = GPULoadStoreSpec(np.array(order.blocks)[by_group].tolist(), sizes, [0] * len(sizes))
        return TransferJob(
            "", source, JobSlots(order.grant, order.grant.slots[by_group], self._manager.pool.block_bytes)
        )

    def _retire(self, cause: Exception | str) -> None:
        if not self._manager.retired:
            self._manager.retire()
            stand_down(self._settings.socket, cause, self._data_parallel_ranks)

    def _attach(self, ranks: list[RankReport]) -> None:
        config, settings = self._vllm_config, self._settings
        try:
            for report in ranks:
                if report.refusal:
                    raise Unsupported(report.refusal)
            expected = [(ranks[0].engine, rank) for rank in range(self._offloading.parallel.world_size)]
            if [(rank.engine, rank.rank) for rank in ranks] != expected:
                raise Unsupported("Not all of the engine's ranks reported their pages.")
            identity = fingerprint.identify(config, self._cache_view, ranks, settings, self._snapshot)
            if self._experts:
                self._experts.check_same_model(identity.origin)
            session = Session(
                settings.socket,
                engine=ranks[0].engine,
                identity=identity,
                deadline=deadlines.SCHEDULER_CALL,
                on_mapping=None,
                bypassed=self._manager.bypassed,
            )
        except Exception as error:
            self._manager.retired = True  # and no more: only the scheduler's thread may touch the saves
            stand_down(settings.socket, error, self._data_parallel_ranks)
            return
        self._manager.open(session, identity)
        logger.info("kvpool: blocks have %d bytes and the fingerprint %s.", identity.block_bytes, identity.fingerprint)


def _data_parallel_ranks(config: VllmConfig) -> range:
    """The ranks of a dense model each believe to be the only one. Just the end of their engine id tells."""
    index = config.parallel_config.data_parallel_index
    is_data_parallel = config.kv_transfer_config.engine_id.endswith(f"_dp{index}")
    return range(index, index + 1) if is_data_parallel else notices.NO_RANKS
