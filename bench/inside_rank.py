"""Runs in vLLM's environment: times the real worker on its CUDA path, with a recorder in place of vLLM's kernels.

The GPU's streams and the driver are the tests' simulated ones. No page is copied, so none takes memory.
"""

import json
import statistics
import sys
import threading
import time
from collections import defaultdict
from typing import Any
from unittest import mock

import numpy as np

from bench.results import require
from harness.gpu.pools import Pool
from harness.gpu.rank import Rank
from harness.gpu.simulator import Gpu
from kvpool.engine.copies import device
from kvpool.vllm.adapter import kernels
from kvpool.vllm.connector import KVPoolConnector

_LAYERS, _KV_HEADS, _RANKS = 80, 8, 8
_PAGE_BYTES = 16 * 2 * 128 * 2  # tokens, K and V, one head's numbers, bfloat16
_BLOCKS = 1024  # on the device and in the pool, whose slots then start in the middle of a page
_TRITON_MODULE = KVPoolConnector.worker_class.triton_module


class Stopwatch:
    """Notes when a job starts on its copy thread, and each call of a kernel."""

    def __init__(self, rank: Any, number: int) -> None:
        self._rank, self._number = rank, number
        self._starts: list[float] = []
        self._calls: list[float] = []
        self._last_plan: tuple[Any, ...] = ()
        run = rank.worker.jobs._run

        def timed_run(*job: Any) -> None:
            self._starts.append(time.perf_counter())
            run(*job)

        rank.worker.jobs._run = timed_run

    def kernel(self, *plan: Any, **options: Any) -> None:
        self._calls.append(time.perf_counter())
        self._last_plan = plan

    def time_job(self, way: str, blocks: Any, slots: Any) -> dict[str, float]:
        """Take a job as vLLM submits it, which wakes the copy thread."""
        rank, numbers, transfer = self._rank, blocks.tolist(), self._rank.transfer(slots)
        self._calls.clear()
        self._starts.clear()
        start = time.perf_counter()
        pointers = rank.pointers(numbers)
        resolved, busy = time.perf_counter(), time.thread_time()
        self._submit(way, 1, pointers, transfer)
        submitting = time.thread_time() - busy
        require(rank.outcome(), "The job failed.")
        self._check(way, blocks, slots, *(column.numpy() for column in self._last_plan))
        seconds = {"vllm": resolved - start, "submit": submitting, "woken": self._calls[0] - self._starts[0]}
        return {name: value * 1e6 for name, value in seconds.items()} | {"calls": len(self._calls)}

    def time_queue(self, way: str, places: list[list[Any]]) -> float:
        """Return the median of jobs that the copy thread finds queued, and so takes one after another."""
        rank, queued = self._rank, threading.Event()
        jobs = [(rank.pointers(blocks.tolist()), rank.transfer(slots)) for blocks, slots in places]
        self._calls.clear()
        self._starts.clear()
        (rank.worker.jobs._saves if way == "save" else rank.worker.jobs._loads).submit(queued.wait)
        for number, job in enumerate(jobs):
            self._submit(way, number, *job)
        queued.set()
        rank.worker.wait({len(jobs) - 1})
        require([result.success for result in rank.worker.get_finished()] == [True] * len(jobs), "A job failed.")
        return 1e6 * statistics.median(call - start for call, start in zip(self._calls, self._starts, strict=True))

    def _submit(self, way: str, number: int, pointers: Any, transfer: Any) -> None:
        if way == "save":
            self._rank.worker.submit_store(number, pointers, transfer)
        else:
            self._rank.worker.submit_load(number, transfer, pointers)

    def _check(self, way: str, blocks: Any, slots: Any, sources: Any, destinations: Any, sizes: Any) -> None:
        """Compare where each page starts at both ends. The parts of pages that were cut come last in a plan."""
        pages, rows = self._rank.pages, self._rank.pool.rows
        size = pages[0].shape[1]
        on_device = np.add.outer(blocks * size, [layer.data_ptr() for layer in pages]).ravel()
        in_pool = np.add.outer(slots * rows.shape[1], (np.arange(_LAYERS) * _RANKS + self._number) * size).ravel()
        ends = [on_device, in_pool + rows.ctypes.data][:: 1 if way == "save" else -1]
        right = np.array_equal([sources[: len(in_pool)], destinations[: len(in_pool)]], ends)
        require(right and sizes.sum() == len(in_pool) * size, "The plan names wrong bytes.")


def measure(jobs: list[tuple[str, int]], rounds: int, repeats: int) -> list[dict[str, Any]]:
    pool, random, results = Pool(_BLOCKS, _LAYERS * _RANKS * _PAGE_BYTES), np.random.default_rng(0), []
    # The ends of the pinned pieces all fall in one rank's pages. That rank has copies to cut, and so the most work.
    number = -pool.rows.ctypes.data % (_RANKS * _PAGE_BYTES) // _PAGE_BYTES
    rank = Rank([_KV_HEADS] * _LAYERS, rank=number, ranks=_RANKS, blocks=_BLOCKS)
    with Gpu() as gpu, mock.patch.object(kernels, "HAS_TRITON", True):
        copier = gpu.copier(kernels.VllmKernels(_PAGE_BYTES, _TRITON_MODULE))
        copier.pin(pool.mapping, lambda: True)
        with mock.patch.object(device, "copier_for", return_value=copier):
            stopwatch = Stopwatch(rank.attach(pool), number)
    with (
        gpu,
        rank,
        mock.patch("vllm._custom_ops.swap_blocks_batch", stopwatch.kernel),
        mock.patch(f"{_TRITON_MODULE}.swap_blocks_batch", stopwatch.kernel),
    ):
        for way, count in jobs:
            samples = defaultdict(list)
            for _ in range(rounds + 1):
                places = [[random.choice(_BLOCKS, count, replace=False) for _ in range(2)] for _ in range(repeats)]
                timings = [stopwatch.time_job(way, blocks, slots) for blocks, slots in places]
                samples["queued"].append(stopwatch.time_queue(way, places))
                for name in timings[0]:
                    sum_up = max if name == "calls" else statistics.median
                    samples[name].append(sum_up(timing[name] for timing in timings))
            results.append({name: taken[1:] for name, taken in samples.items()} | {"calls": max(samples["calls"])})
    return results


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
