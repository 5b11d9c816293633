"""Which of vLLM's kernels gets a plan. The kernels themselves need a GPU, so these tests record the calls."""

import functools
import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import _custom_ops as ops
from vllm.v1.kv_offload.cpu.platforms import cuda

from harness.gpu.pools import Pool
from harness.gpu.simulator import Gpu
from kvpool.engine.copies.plan import Page, Planner
from kvpool.vllm.adapter import kernels
from kvpool.vllm.connector import KVPoolConnector

SLOTS, MIB = 40, 1 << 20
make_copier = KVPoolConnector.worker_class.make_copier


@pytest.fixture
def calls(monkeypatch):
    calls = []

    def recorder(name, kernel):
        def record(*arguments, **named):
            given = inspect.signature(kernel).bind(*arguments, **named).arguments
            assert all(each.dtype == torch.int64 and each.dim() == 1 and each.is_contiguous() for each in arguments)
            calls.append((name, given["is_src_access_order_any"], given.get("bytes_per_chunk")))

        return record

    monkeypatch.setattr(ops, "swap_blocks_batch", recorder("engines", ops.swap_blocks_batch))
    twin = recorder("triton", cuda.swap_blocks_batch)
    monkeypatch.setattr(cuda, "swap_blocks_batch", twin)
    for module in (kernels, cuda):
        monkeypatch.setattr(module, "HAS_TRITON", True)
    return calls


@pytest.fixture
def gpu():
    with Gpu() as gpu:
        yield gpu


def copy(copier, pool, page, slots, *, saving=False):
    slots, planner = np.array(slots), Planner([[page]])
    moves = [pool.move([torch.empty(SLOTS, page.size, dtype=torch.int8)], slots, slots)]
    job = (copier.save, planner.save(moves)) if saving else (copier.load, planner.load(moves), pool.mapping)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(*job, copier.mark()).result()


@pytest.mark.parametrize("saving", [True, False])
@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("size", [1000, 1004, 8192, 18432, (28 << 10) - 8, 28 << 10, 64 << 10])
def test_the_kernel_is_the_one_that_vllm_would_choose(calls, gpu, monkeypatch, size, pinned, saving):
    monkeypatch.setattr(cuda, "triton", SimpleNamespace(next_power_of_2=lambda n: 2 ** int(np.ceil(np.log2(n)))))
    copier, pool = make_copier(torch.device("cuda:0"), size), Pool(SLOTS, MIB)
    copier.pin(pool.mapping, lambda: pinned)

    copy(copier, pool, Page(0, size), range(SLOTS), saving=saving)

    theirs = cuda.CudaRuntime()._select_copy_fn(saving, pinned, [size])
    chunk = theirs.keywords["bytes_per_chunk"] if isinstance(theirs, functools.partial) else None
    assert calls == [("triton" if chunk else "engines", not saving, chunk)]


def test_triton_reads_no_memory_that_is_not_pinned_yet_or_not_aligned(calls, gpu):
    copier, pool, asked = make_copier(torch.device("cuda:0"), 8192), Pool(SLOTS, MIB), itertools.count()
    copier.pin(pool.mapping, lambda: next(asked) < 3)
    pinned = [slot for slot in range(SLOTS) if gpu.is_pinned(pool.rows[slot].ctypes.data + 4096, 4096)]

    copy(copier, pool, Page(4096, 4096), pinned)
    copy(copier, pool, Page(4096, 4096), [pinned[-1] + 1, *pinned])
    copy(copier, pool, Page(4, 4096), pinned)

    assert [name for name, *_ in calls] == ["triton", "engines", "engines"]


def test_the_copy_engines_take_over_if_triton_fails(calls, gpu, monkeypatch):
    def fail(*arguments, **named):
        calls.append(("failed",))
        raise RuntimeError("no compiler")

    monkeypatch.setattr(cuda, "swap_blocks_batch", fail)
    copier, pool = make_copier(torch.device("cuda:0"), 8192), Pool(SLOTS, MIB)
    copier.pin(pool.mapping, lambda: True)

    for _ in range(2):
        copy(copier, pool, Page(0, 8192), range(SLOTS))

    assert [name for name, *_ in calls] == ["failed", "engines", "engines"]
