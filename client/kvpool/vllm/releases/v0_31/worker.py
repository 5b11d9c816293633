"""Up to 0.33 a job names its device blocks by number, and vLLM ends the engine if a copy fails.

So a rank tells vLLM that every job succeeded, and keeps the failures. The connector reports them as 0.34 does: a
failed load's request in `failed_recving`, which makes vLLM recompute it, and each failed job in `JobReports`.

Invariant: a failure reaches the scheduler in the same output as the end of its job.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.kv_offload.base import CanonicalKVCaches, GPULoadStoreSpec, TransferResult

from kvpool.engine.copies.jobs import JobPages
from kvpool.vllm.adapter.pages import RankReport
from kvpool.vllm.adapter.worker import PoolWorker


@dataclass
class JobReports(OffloadingWorkerMetadata):
    failed_jobs: set[int] = field(default_factory=set)

    def aggregate(self, other: "JobReports") -> "JobReports":
        merged = super().aggregate(other)
        return JobReports(merged.completed_jobs, merged.transfer_stats, self.failed_jobs | other.failed_jobs)


class Worker(PoolWorker):
    def __init__(self, socket_path: str, report: RankReport, ranks: int, caches: CanonicalKVCaches, *more: Any) -> None:
        super().__init__(socket_path, report, ranks, caches, *more)
        self.failed_jobs: set[int] = set()  # until the connector reports them
        by_group = [[caches.tensors[ref.tensor_idx].tensor for ref in refs] for refs in caches.group_data_refs]
        self._starts = [np.array([layer.data_ptr() for layer in layers], np.int64) for layers in by_group]
        self._strides = [np.array([layer.stride(0) for layer in layers], np.int64) for layers in by_group]

    def get_finished(self) -> list[TransferResult]:
        results = super().get_finished()
        for result in results:
            if not result.success:
                self.failed_jobs.add(result.job_id)
                result.success = True
        return results

    def job_pages(self, pointers: GPULoadStoreSpec) -> JobPages:
        by_group = np.split(pointers.block_ids.astype(np.int64), np.cumsum(pointers.group_sizes)[:-1])
        addresses = [
            (starts[:, None] + strides[:, None] * blocks).ravel()
            for starts, strides, blocks in zip(self._starts, self._strides, by_group, strict=True)
        ]
        return JobPages(np.concatenate(addresses), pointers.group_sizes)
