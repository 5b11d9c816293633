"""In 0.36 a request's keys are made on demand, a manager commits to a hit, and vLLM saves an answer's last state."""

from collections.abc import Callable, Collection
from typing import Any, cast

from vllm.distributed.kv_transfer.kv_connector.v1.offloading import scheduler as offloading
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_offload.base import OffloadKey, ReqContext, StepEndContext, StepResult
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from kvpool.engine.scheduler.view import BlockKey
from kvpool.vllm.adapter.connector import ConnectorAdapter
from kvpool.vllm.adapter.offloading_manager import ManagerAdapter
from kvpool.vllm.adapter.save_collector import SaveCollector
from kvpool.vllm.adapter.views import VllmRequestView
from kvpool.vllm.adapter.worker import PoolWorker
from kvpool.vllm.releases.v0_36.config import Reader


class RequestView(VllmRequestView):
    @property
    def position(self) -> Callable[[BlockKey], int]:
        return cast("Callable[[BlockKey], int]", self._status.key_index.get_position)

    def update_keys(self) -> None:
        """They follow the request's hashes."""


class Manager(ManagerAdapter):
    def commit_hits(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> dict[OffloadKey, CacheHitSource] | None:
        """The lease waits for `prepare_load`, since the request may not get its device blocks in this step."""
        return dict.fromkeys(keys, CacheHitSource.HOST) or None

    def on_step_end(self, context: StepEndContext) -> StepResult:
        return StepResult()


class Collector(SaveCollector):
    def record_dropped_chunks(self, num_chunks: int) -> None:
        """vLLM judges that by the block numbers that it has kept. `SaveQueue` counts what is really dropped."""


class Worker(PoolWorker):
    triton_module = "vllm.v1.kv_offload.cpu.platforms.cuda"

    def make_compute_wait(self, job_ids: set[int]) -> None:
        """The copies are queued by threads of their own, so the device cannot wait in the host's place."""
        self.wait(job_ids)


class Connector(ConnectorAdapter):
    config_reader = Reader()
    view_class = RequestView
    manager_class = Manager
    worker_class = Worker
    collector_class = Collector

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.scheduler._store_finished_decode = False  # `DecodeCheckpoints` says which of an answer's states are kept

    def may_load(self, request: Request, status: Any) -> bool:
        if self._hooks.has_loaded(request):
            # With this mark vLLM ignores a connector that says to wait, so the request would never leave the head of
            # those that hold blocks. `status` remembers the failure.
            request.has_failed_kv_load = False
        return super().may_load(request, status)

    def match(self, status: Any, most_tokens: int | None) -> int:
        return int(self.scheduler._lookup(status, most_tokens, probe=offloading._LookupProbe()))
