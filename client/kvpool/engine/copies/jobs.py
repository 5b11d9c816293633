"""A rank's side: copy this rank's share of each block, in the background, and never talk to the sidecar about it.

Invariant: a load that is reported as failed has left zeros in its destination. vLLM does not always clear a block
before it uses it again, and stray NaNs spoil later requests.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers, LoadStoreSpec, OffloadingWorker, TransferResult

from kvpool.engine.copies import device
from kvpool.engine.copies.plan import Addresses, GroupAddresses, Planner
from kvpool.protocol.keys import Indices
from kvpool.session.mapping import Grant, Mapping
from kvpool.session.session import attach_rank
from kvpool.vllm.adapter import weight_changes
from kvpool.vllm.adapter.pages import RankReport
from kvpool.vllm.plugin import logger


@dataclass
class JobSlots(LoadStoreSpec):
    """The pool's end of a job. `slots` are in the order of the job's device blocks."""

    grant: Grant | None  # None: the blocks are gone, and the job is to fail
    slots: Indices
    block_bytes: int


class IdleWorker(OffloadingWorker):
    """For a rank that cannot use the pool. The scheduler knows that, and sends it no job."""

    retired = False

    def submit_store(self, *job: Any) -> bool:
        return False

    submit_load = submit_store

    def get_finished(self) -> list[TransferResult]:
        return []

    def wait(self, job_ids: set[int]) -> None:
        pass

    def allow_pinning(self) -> None:
        pass

    drain = allow_pinning


class PoolWorker(OffloadingWorker):
    def __init__(self, socket_path: str, report: RankReport, ranks: int, caches: CanonicalKVCaches) -> None:
        self.retired = False  # once the weights have changed, no block may go in or out
        weight_changes.watch(self)
        self._report, self._ranks = report, ranks
        self._layers = [
            [caches.tensors[ref.tensor_idx].tensor[:, : ref.page_size_bytes] for ref in refs]
            for refs in caches.group_data_refs
        ]
        self._planner = Planner([part.pages for part in report.slot_parts])
        self._min_slot_bytes = max(part.min_slot_bytes for part in report.slot_parts)
        largest_page = max(page.size for part in report.slot_parts for page in part.pages)
        self._copier = device.copier_for(caches.tensors[0].tensor.device, largest_page)
        # A request waits for its load, so loads never queue behind saves.
        self._saves, self._loads = (futures.ThreadPoolExecutor(1, f"kvpool-{name}") for name in ("save", "load"))
        self._running: dict[int, futures.Future[None]] = {}
        self._finished: deque[TransferResult] = deque()
        self._may_pin = threading.Event()
        self._attachment = attach_rank(socket_path, engine=report.engine, on_mapping=self._prepare)

    def allow_pinning(self) -> None:
        self._may_pin.set()

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: JobSlots) -> bool:
        after = self._copier.mark()
        self._running[job_id] = self._saves.submit(self._run, job_id, self._save, device_ptrs, dst_spec, after)
        return True

    def submit_load(
        self, job_id: int, src_spec: JobSlots, device_ptrs: DevicePointers, expedited: bool = False
    ) -> bool:
        after = self._copier.mark()
        self._running[job_id] = self._loads.submit(self._run, job_id, self._load, device_ptrs, src_spec, after)
        return True

    def get_finished(self) -> list[TransferResult]:
        results = [self._finished.popleft() for _ in range(len(self._finished))]
        for result in results:
            del self._running[result.job_id]
        return results

    def wait(self, job_ids: set[int]) -> None:
        futures.wait([job for job_id in job_ids if (job := self._running.get(job_id))])

    def drain(self) -> None:
        self.wait(set(self._running))

    def shutdown(self) -> None:
        self._saves.shutdown()
        self._loads.shutdown()
        self._attachment.close()
        self._may_pin.set()

    def _prepare(self, mapping: Mapping, stop: threading.Event) -> None:
        mapping.prefault(stop)
        if isinstance(self._copier, device.CudaCopier):
            self._may_pin.wait()
            self._copier.pin(mapping, lambda: not stop.is_set() and self._attachment.mapping is mapping)

    def _run(
        self,
        job_id: int,
        copy: Callable[[DevicePointers, JobSlots, object], int | None],
        pointers: DevicePointers,
        transfer: JobSlots,
        after: object,
    ) -> None:
        """`copy` returns how many bytes it moved, or None if the pool no longer has the job's slots."""
        start = time.monotonic()
        try:
            moved = copy(pointers, transfer, after)
        except Exception:
            logger.exception("kvpool: a copy failed.")
            moved = None
        self._finished.append(TransferResult(job_id, moved is not None, moved, time.monotonic() - start))

    def _save(self, pointers: DevicePointers, transfer: JobSlots, after: object) -> int | None:
        mapping = self._attachment.mapping  # held until the copy is over, since a plan has only addresses
        if mapping is None or (slots := self._slot_addresses(mapping, transfer)) is None:
            return None
        plan = self._planner.save(self._moves(pointers, slots, transfer.block_bytes))
        self._copier.save(plan, after)
        return int(plan.sizes.sum())

    def _load(self, pointers: DevicePointers, transfer: JobSlots, after: object) -> int | None:
        mapping, moved = self._attachment.mapping, None
        try:
            if mapping is not None and (slots := self._slot_addresses(mapping, transfer)) is not None:
                plan = self._planner.load(self._moves(pointers, slots, transfer.block_bytes))
                self._copier.load(plan, mapping, after)
                if self._slot_addresses(mapping, transfer) is not None:  # the lease may have run out meanwhile
                    moved = int(plan.sizes.sum())
        finally:
            if moved is None:
                self._copier.zero(self._device_blocks(pointers), after)
        return moved

    def _slot_addresses(self, mapping: Mapping, transfer: JobSlots) -> Addresses | None:
        """Return None unless the grant holds, on slots that fit this engine's blocks."""
        if self.retired or transfer.grant is None or transfer.block_bytes < self._min_slot_bytes:
            return None
        return mapping.addresses(transfer.grant, transfer.slots, transfer.block_bytes)

    def _moves(self, pointers: DevicePointers, slots: Addresses, block_bytes: int) -> list[GroupAddresses]:
        if sum(pointers.group_block_counts) != len(slots):
            raise ValueError(f"The job has {pointers.group_block_counts} blocks and {len(slots)} slots.")
        moves = []
        for group, blocks, on_device in self._by_group(pointers):
            in_pool = slots[blocks]
            if self._report.slot_parts[group].by_rank:
                in_pool = in_pool + self._report.rank * (block_bytes // self._ranks)
            moves.append(GroupAddresses(group, on_device, in_pool))
        return moves

    def _device_blocks(self, pointers: DevicePointers) -> device.Blocks:
        """The addresses in a group's first layer tell the block numbers."""
        found = []
        for group, _, on_device in self._by_group(pointers):
            layers = self._layers[group]
            found.append((layers, (on_device[0] - layers[0].data_ptr()) // layers[0].stride(0)))
        return found

    def _by_group(self, pointers: DevicePointers) -> Iterator[tuple[int, slice, Addresses]]:
        """Yield each group that the job touches, its range among the job's blocks, and its pages by layer and block."""
        addresses, first_address, first_block = pointers.ptrs.view(np.int64), 0, 0
        for group, count in enumerate(pointers.group_block_counts):
            layers = len(self._layers[group])
            if count and layers:  # a pipeline stage may have no layer of a group
                on_device = addresses[first_address : first_address + layers * count].reshape(layers, count)
                yield group, slice(first_block, first_block + count), on_device
            first_address += layers * count
            first_block += count
