"""Hand a plan to vLLM's batch copy, choosing among its kernels as its own offloading does.

The copy engines take every save, and every load of large pages. Small pages load faster by a Triton kernel, which
reads host memory from the GPU in words of 8 bytes: it would fault on memory that is not pinned or not aligned.
Once that kernel has failed, the copy engines take all loads. To them a plan is one `cuMemcpyBatchAsync`.
"""

import importlib

import numpy as np
import torch
from vllm import _custom_ops as ops
from vllm.triton_utils import HAS_TRITON

from kvpool.engine.copies.plan import Plan
from kvpool.engine.stand_down import logger

_WORD_BYTES = 8
_MAX_CHUNK_BYTES = 8192  # that the Triton kernel moves in one step


class VllmKernels:
    """Each call queues its plan on the current stream."""

    name = "vLLM's swap_blocks_batch"

    def __init__(self, largest_page: int, triton_module: str) -> None:
        self._triton = importlib.import_module(triton_module)
        self._use_triton = HAS_TRITON and largest_page < self._triton.THRESHOLD_BYTES
        self._chunk_bytes = min(1 << (largest_page - 1).bit_length(), _MAX_CHUNK_BYTES)

    def save(self, plan: Plan) -> None:
        # The source is the live cache, so it must be read in the stream's order.
        ops.swap_blocks_batch(*map(torch.from_numpy, plan), is_src_access_order_any=False)

    def load(self, plan: Plan, *, pinned: bool) -> None:
        # No stream writes the leased slots, so the driver may read them ahead.
        tensors = list(map(torch.from_numpy, plan))
        if self._use_triton and pinned and _is_aligned(plan):
            try:
                self._triton.swap_blocks_batch(
                    *tensors, is_src_access_order_any=True, bytes_per_chunk=self._chunk_bytes
                )
                return
            except Exception:  # it needs a compiler at its first use, and device memory for the plan
                logger.exception("kvpool: vLLM's Triton copy failed. From now on, loads use the copy engines.")
                self._use_triton = False
        ops.swap_blocks_batch(*tensors, is_src_access_order_any=True)


def _is_aligned(plan: Plan) -> bool:
    return not any(np.bitwise_or.reduce(column) % _WORD_BYTES for column in plan)
