"""Runs in an engine's process: lets a CPU's worker sleep as a GPU's does. vLLM's own ignores the calls.

Memory that sleeps is wiped, and any access to it ends the process. It wakes at the same addresses. As in vLLM, level 1
restores the parameters and level 2 does not. No connector is told, as in the oldest releases.
"""

import ctypes
import mmap

import torch
from safetensors.torch import load_file
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker

from harness.engine import inside

_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_asleep = {}  # by tag: each piece of memory, and what to restore there


def install():
    type(current_platform).is_sleep_mode_available = lambda platform: True
    CPUWorker.sleep, CPUWorker.discard, CPUWorker.wake_up = _sleep, _discard, _wake_up


def _sleep(worker, level=1):
    _discard(worker, ["kv_cache"])
    _unmap("weights", worker.get_model().parameters(), restore=level == 1)


def _discard(worker, tags):
    if "kv_cache" not in _asleep:
        _unmap("kv_cache", [each.tensor for each in get_kv_transfer_group().connector_worker.spec.caches.tensors])


def _wake_up(worker, tags=None):
    for tag in tags or list(_asleep):
        for memory, backup in _asleep.pop(tag):
            _protect(memory, mmap.PROT_READ | mmap.PROT_WRITE)
            if backup is not None:
                memory.copy_(backup)


def _unmap(tag, tensors, *, restore=False):
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    memories = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values()]
    _asleep[tag] = [(memory, memory.clone() if restore else None) for memory in memories]
    for memory in memories:
        _protect(memory.zero_(), _NO_ACCESS)


def _protect(memory, access):
    start = memory.data_ptr() + -memory.data_ptr() % mmap.PAGESIZE
    length = (memory.data_ptr() + len(memory) - start) // mmap.PAGESIZE * mmap.PAGESIZE
    assert length <= 0 or _mprotect(start, length, access) == 0


def on_core(method, *args, **named):
    return getattr(inside.core(), method)(*args, **named)


def reload_with_one_bit_changed(name):
    weights = load_file(f"{inside.llm.llm_engine.model_config.model}/model.safetensors")
    weights[name].view(torch.int32).view(-1)[5] ^= 1
    inside.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": list(weights.items())})


def worker_identity():
    return id(get_kv_transfer_group().connector_worker.worker)
