"""Runs in an engine's process, before it starts, so that its ranks inherit what is changed here."""

import contextlib
import os

import torch
from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.worker.cpu_worker import CPUWorker

from kvpool.engine.copies.device import HostCopier
from kvpool.engine.copies.jobs import CopyJobs
from kvpool.engine.stand_down import Unsupported


def fail_copies_of_the_second_rank(folder):
    """A file there named "save" or "load" fails the next such copy, which removes it."""
    for kind in ("save", "load"):
        setattr(HostCopier, kind, _failing_once(getattr(HostCopier, kind), f"{folder}/{kind}"))


def _failing_once(copy, trigger):
    def copy_or_fail(*args):
        if get_tp_group().rank_in_group == 1:
            with contextlib.suppress(FileNotFoundError):
                os.remove(trigger)
                raise RuntimeError("The test fails this copy.")
        copy(*args)

    return copy_or_fail


def log_start_up():
    CPUWorker.compile_or_warm_up_model = _logging(CPUWorker.compile_or_warm_up_model, "event: graphs captured")
    CopyJobs.allow_pinning = _logging(CopyJobs.allow_pinning, "event: may pin")


def _logging(method, line):
    def call_and_log(*args, **named):
        result = method(*args, **named)
        print(line, flush=True)
        return result

    return call_and_log


def refusal_of_pages(*, padded, kernel_blocks):
    """Return what 0.34's adapter says of a layer of 4 blocks, each of which is so many blocks to the kernel."""
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    from kvpool.vllm.releases.v0_34.connector import check_page

    page = 512 if padded else 256  # bytes
    spec = FullAttentionSpec(block_size=8, num_kv_heads=1, head_size=4, dtype=torch.float32, page_size_padded=page)
    try:
        check_page("layer", spec, torch.zeros(4 * kernel_blocks, page // 4 // kernel_blocks), 4)
    except Unsupported as error:
        return str(error)
    return None
