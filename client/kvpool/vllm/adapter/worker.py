"""Pass the jobs of vLLM's offloading connector on to a rank's `CopyJobs`."""

from typing import Any

import numpy as np
import torch
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingWorker, TransferResult

from kvpool.engine.copies import device
from kvpool.engine.copies.jobs import CopyJobs, JobPages, RankCache
from kvpool.engine.job_slots import JobSlots
from kvpool.engine.rank_news import RankNews
from kvpool.engine.weights.lora_files import RankLoras
from kvpool.engine.weights.state import WeightState
from kvpool.vllm.adapter.kernels import VllmKernels
from kvpool.vllm.adapter.pages import RankReport


class IdleWorker(OffloadingWorker):
    """For a rank that cannot use the pool. The scheduler knows that, and sends it no job."""

    def submit_store(self, *job: Any) -> bool:
        raise AssertionError("A rank that cannot use the pool got a job.")

    submit_load = wait = make_compute_wait = submit_store

    def get_finished(self) -> list[TransferResult]:
        return []

    def take_news(self) -> RankNews:
        return RankNews()

    def allow_pinning(self) -> None:
        pass

    def drain(self) -> None:
        pass


class PoolWorker(OffloadingWorker):
    triton_module = "vllm.v1.kv_offload.cpu.swap_blocks_triton"  # has the kernel that loads small pages

    def __init__(
        self,
        socket_path: str,
        report: RankReport,
        ranks: int,
        caches: CanonicalKVCaches,
        loras: RankLoras,
        weights: WeightState,
    ) -> None:
        self._has_told_retirement = False
        self._loras, self._weights = loras, weights
        layers = [
            [caches.tensors[ref.tensor_idx].tensor[:, : ref.page_size_bytes] for ref in refs]
            for refs in caches.group_data_refs
        ]
        largest_page = max(page.size for part in report.slot_parts for page in part.pages)
        self.jobs = CopyJobs(
            RankCache(report.rank, ranks, layers, report.slot_parts),
            self.make_copier(caches.tensors[0].tensor.device, largest_page),
            socket_path=socket_path,
            engine=report.engine,
            is_retired=weights.forbids_copies,
            will_compute_with=loras.will_compute_with,
        )

    @classmethod
    def make_copier(cls, torch_device: torch.device, largest_page: int) -> device.Copier:
        kernels = VllmKernels(largest_page, cls.triton_module)  # on a CPU too, so that every test of a release finds it
        return device.copier_for(torch_device, lambda driver: kernels)

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: JobSlots) -> bool:
        self.jobs.start_save(job_id, self.job_pages(device_ptrs), dst_spec)
        return True

    def submit_load(self, job_id: int, src_spec: JobSlots, device_ptrs: Any, expedited: bool = False) -> bool:
        self.jobs.start_load(job_id, self.job_pages(device_ptrs), src_spec)
        return True

    def get_finished(self) -> list[TransferResult]:
        return [
            TransferResult(job, moved is not None, moved, seconds) for job, moved, seconds in self.jobs.take_results()
        ]

    def job_pages(self, pointers: Any) -> JobPages:
        """`pointers` is how vLLM names the device's end of a job."""
        return JobPages(pointers.ptrs.view(np.int64), pointers.group_block_counts)

    def take_news(self) -> RankNews:
        retired = self._weights.changed  # read once, since a thread that copies may set it
        news = RankNews(retired=retired and not self._has_told_retirement, lora_loads=self._loras.take_reports())
        self._has_told_retirement = retired
        return news

    def wait(self, job_ids: set[int]) -> None:
        self.jobs.wait(job_ids)

    def allow_pinning(self) -> None:
        self.jobs.allow_pinning()

    def drain(self) -> None:
        self.jobs.drain()

    def shutdown(self) -> None:
        self.jobs.close()
