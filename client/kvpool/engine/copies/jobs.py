"""Run a rank's saves and loads in the background. The scheduler holds the leases, so a rank never asks the sidecar.

Saves and loads have a thread each: a request waits for its load, so loads never queue behind saves. A job starts after
all the work that the engine had queued on the device when it submitted the job.

Invariant: a load succeeds only if its lease held before the copy and after it, and its request's LoRA adapter, if any,
still has the content that computed the blocks.
Invariant: a load that is reported as failed has left zeros in its destination. vLLM does not always clear a block
before it uses it again, and stray NaNs spoil later requests.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

import torch

from kvpool.engine.copies import device
from kvpool.engine.copies.plan import Addresses, GroupAddresses, Planner
from kvpool.engine.copies.slot_layout import SlotPart
from kvpool.engine.job_slots import JobSlots
from kvpool.engine.lora_content import ExpectedLora
from kvpool.engine.stand_down import logger
from kvpool.session.mapping import Mapping
from kvpool.session.session import attach_rank


class RankCache(NamedTuple):
    """What one rank holds. `layers` and `slot_parts` have an entry for each cache group."""

    rank: int
    ranks: int
    layers: Sequence[Sequence[torch.Tensor]]  # each of the shape (blocks, page bytes)
    slot_parts: Sequence[SlotPart]


class JobPages(NamedTuple):
    """The device's end of a job."""

    addresses: Addresses  # of each page: by cache group, within that by layer, and within that by block
    block_counts: Sequence[int]  # for each cache group


class JobResult(NamedTuple):
    job: int
    moved_bytes: int | None  # None if the job failed
    seconds: float


class CopyJobs:
    def __init__(
        self,
        cache: RankCache,
        copier: device.Copier,
        *,
        socket_path: str,
        engine: str,
        is_retired: Callable[[], bool],
        will_compute_with: Callable[[ExpectedLora], bool],
    ) -> None:
        """Once `is_retired` says that the weights have changed, no block goes in or out."""
        self._cache, self._copier, self._is_retired = cache, copier, is_retired
        self._will_compute_with = will_compute_with
        self._planner = Planner([part.pages for part in cache.slot_parts])
        self._min_slot_bytes = max(part.min_slot_bytes for part in cache.slot_parts)
        self._saves = futures.ThreadPoolExecutor(1, "kvpool-save")
        self._loads = futures.ThreadPoolExecutor(1, "kvpool-load")
        self._running: dict[int, futures.Future[None]] = {}
        self._finished: deque[JobResult] = deque()
        self._may_pin = threading.Event()
        self._attachment = attach_rank(socket_path, engine=engine, on_mapping=self._prepare)

    def allow_pinning(self) -> None:
        """Call this once the engine has captured its graphs."""
        self._may_pin.set()

    def start_save(self, job: int, pages: JobPages, slots: JobSlots) -> None:
        after = self._copier.mark()
        self._running[job] = self._saves.submit(self._run, job, self._save, pages, slots, after)

    def start_load(self, job: int, pages: JobPages, slots: JobSlots) -> None:
        after = self._copier.mark()
        self._running[job] = self._loads.submit(self._run, job, self._load, pages, slots, after)

    def take_results(self) -> list[JobResult]:
        results = [self._finished.popleft() for _ in range(len(self._finished))]
        for result in results:
            del self._running[result.job]
        return results

    def wait(self, jobs: set[int]) -> None:
        futures.wait([self._running[job] for job in jobs if job in self._running])

    def drain(self) -> None:
        self.wait(set(self._running))

    def close(self) -> None:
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
        job: int,
        copy: Callable[[JobPages, JobSlots, object], int | None],
        pages: JobPages,
        slots: JobSlots,
        after: object,
    ) -> None:
        """`copy` returns how many bytes it moved, or None if the pool no longer has the job's slots."""
        start = time.monotonic()
        try:
            moved = copy(pages, slots, after)
        except Exception:
            logger.exception("kvpool: a copy failed.")
            moved = None
        self._finished.append(JobResult(job, moved, time.monotonic() - start))

    def _save(self, pages: JobPages, slots: JobSlots, after: object) -> int | None:
        mapping = self._attachment.mapping  # held until the copy is over, since a plan has only addresses
        in_pool = self._slot_addresses(mapping, slots)
        if in_pool is None:
            return None
        plan = self._planner.save(self._addresses(pages, in_pool, slots.block_bytes))
        self._copier.save(plan, after)
        return int(plan.sizes.sum())

    def _load(self, pages: JobPages, slots: JobSlots, after: object) -> int | None:
        mapping, moved = self._attachment.mapping, None
        try:
            in_pool = self._slot_addresses(mapping, slots)
            if mapping is not None and in_pool is not None:
                plan = self._planner.load(self._addresses(pages, in_pool, slots.block_bytes))
                self._copier.load(plan, mapping, after)
                lease_held = self._slot_addresses(mapping, slots) is not None  # it may have run out meanwhile
                if lease_held and (slots.lora is None or self._will_compute_with(slots.lora)):
                    moved = int(plan.sizes.sum())
        finally:
            if moved is None:
                self._copier.zero(self._device_blocks(pages), after)
        return moved

    def _slot_addresses(self, mapping: Mapping | None, slots: JobSlots) -> Addresses | None:
        """Return None unless the grant holds, on slots that fit this engine's blocks."""
        if mapping is None or self._is_retired() or slots.grant is None or slots.block_bytes < self._min_slot_bytes:
            return None
        return mapping.addresses(slots.grant, slots.slots, slots.block_bytes)

    def _addresses(self, pages: JobPages, slots: Addresses, block_bytes: int) -> list[GroupAddresses]:
        if sum(pages.block_counts) != len(slots):
            raise ValueError(f"The job has {pages.block_counts} blocks and {len(slots)} slots.")
        cache, groups = self._cache, []
        for group, blocks, on_device in self._by_group(pages):
            in_pool = slots[blocks]
            if cache.slot_parts[group].by_rank:
                in_pool = in_pool + cache.rank * (block_bytes // cache.ranks)
            groups.append(GroupAddresses(group, on_device, in_pool))
        return groups

    def _device_blocks(self, pages: JobPages) -> device.Blocks:
        """The addresses in a group's first layer tell the block numbers."""
        found = []
        for group, _, on_device in self._by_group(pages):
            layers = self._cache.layers[group]
            found.append((layers, (on_device[0] - layers[0].data_ptr()) // layers[0].stride(0)))
        return found

    def _by_group(self, pages: JobPages) -> Iterator[tuple[int, slice, Addresses]]:
        """Yield each group that the job touches, its range among the job's blocks, and its pages by layer and block."""
        first_address, first_block = 0, 0
        for group, count in enumerate(pages.block_counts):
            layers = len(self._cache.layers[group])
            if count and layers:  # a pipeline stage may have no layer of a group
                on_device = pages.addresses[first_address : first_address + layers * count].reshape(layers, count)
                yield group, slice(first_block, first_block + count), on_device
            first_address += layers * count
            first_block += count
