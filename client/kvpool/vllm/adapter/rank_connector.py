"""The connector's set-up, and its hooks in each rank. vLLM makes one instance for each rank, and one for the scheduler.

A rank that cannot use the pool says why in its report, and the scheduler then stands down for the whole engine.
"""

import uuid
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches

from kvpool.engine.stand_down import describe
from kvpool.engine.weights.state import WeightState
from kvpool.vllm.adapter import early_flush, rank_facts, weight_changes
from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.adapter.expert_group import shares_experts
from kvpool.vllm.adapter.kv_heads import map_layers
from kvpool.vllm.adapter.lora_ranks import LoraWatcher
from kvpool.vllm.adapter.offloading_manager import ManagerAdapter
from kvpool.vllm.adapter.pages import RankReport, check_strides, plan_slot_part
from kvpool.vllm.adapter.pool_spec import as_offloading
from kvpool.vllm.adapter.rank_metadata import RankMetadata
from kvpool.vllm.adapter.rank_sleep import RankSleep
from kvpool.vllm.adapter.worker import IdleWorker, PoolWorker
from kvpool.vllm.settings import ConnectorSettings


class RankConnector(OffloadingConnector):
    config_reader: ConfigReader
    manager_class: type[ManagerAdapter] = ManagerAdapter
    worker_class: type[PoolWorker] = PoolWorker

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        transfer = vllm_config.kv_transfer_config
        self._settings = ConnectorSettings.read(transfer.kv_connector_extra_config)
        if self._settings.by_hand:
            self.config_reader.check_engine(vllm_config)
            if self._settings.loads:
                transfer.kv_load_failure_policy = "recompute"  # the default turns a lost block into a failed request
        super().__init__(as_offloading(vllm_config, self.manager_class), role, kv_cache_config)
        self._offloading = build_offloading_config(self._vllm_config, kv_cache_config)
        if role is KVConnectorRole.WORKER:
            # Not the engine id, which a user may fix: the name must be new at each start.
            name = get_pp_group().broadcast_object(get_tp_group().broadcast_object(uuid.uuid4().hex))
            self._report = RankReport(name, self._offloading.parallel.rank)
            self._lora_watcher = LoraWatcher(vllm_config, self._report.rank, self.config_reader.known)
            early_flush.install(RankConnector)

    @classmethod
    def build_prom_metrics(cls, vllm_config: VllmConfig, *more: Any) -> Any:
        return super().build_prom_metrics(as_offloading(vllm_config, cls.manager_class), *more)

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        try:
            super().register_kv_caches(kv_caches)
            self.connector_worker.worker = self._make_worker(self.connector_worker.spec.caches, kv_caches)
        except Exception as error:
            if self._settings.by_hand:
                raise
            self.connector_worker.worker = IdleWorker()
            self._report.refusal = describe(error)

    def get_handshake_metadata(self) -> RankReport:
        return self._report

    def on_kv_cache_ready(self) -> None:
        self.connector_worker.worker.allow_pinning()

    def unregister_kv_caches(self) -> None:
        """The cache's memory is about to go, and an engine in its caller's process has not waited for the copies."""
        self.handle_preemptions(OffloadingConnectorMetadata({}, {}))  # starts those that wait for the next step
        self.connector_worker.worker.drain()

    def build_connector_worker_meta(self) -> RankMetadata | None:
        jobs, news = super().build_connector_worker_meta(), self.connector_worker.worker.take_news()
        return RankMetadata(jobs or OffloadingWorkerMetadata(), news) if jobs or news else None

    def _make_worker(self, caches: CanonicalKVCaches, tensors: dict[str, torch.Tensor]) -> PoolWorker:
        config = self._offloading
        layers = map_layers(self._vllm_config, self._kv_cache_config, tensors, self.config_reader.count_kv_heads)
        check_strides(config, caches, tensors)
        groups = zip(config.groups, caches.group_data_refs, strict=True)
        self._report.slot_parts = [plan_slot_part(config, group, refs, layers) for group, refs in groups]
        self._report.backends = [backend.full_cls_name() for backend in get_current_attn_backends(self._vllm_config)]
        self._report.facts = rank_facts.gather(self._vllm_config, self._kv_cache_config, self.config_reader)
        get_world_store = torch.distributed.distributed_c10d._get_default_store
        weights = WeightState(get_world_store() if shares_experts(self._vllm_config) else None)
        worker = self.worker_class(
            self._settings.socket, self._report, config.parallel.world_size, caches, self._lora_watcher.loras, weights
        )
        sleep = RankSleep(self.unregister_kv_caches, [each.tensor for each in caches.tensors])
        weight_changes.watch(weights, self.config_reader.known.calls, sleep)
        return worker
