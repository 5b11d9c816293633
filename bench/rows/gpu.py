"""The connector's device copy against one pinned cudaMemcpy. Needs torch and numpy alone, in this environment."""

import importlib.util
import os
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from bench.results import OURS, Check, Row, interleave, require
from bench.scale import Scale
from kvpool._mapping import Mapping

_LAYERS = 32
_PAGE_BYTES = 16 * 2 * 8 * 128 * 2  # Llama-8B: tokens, K and V, heads, head size, bfloat16
_SLOT_BYTES = _LAYERS * _PAGE_BYTES
_LIMIT = "cudaMemcpy"
_TITLES = [f"GPU {way}, Llama-8B pages over {_LAYERS} layers" for way in ("save", "load")]


def measure(scale: Scale) -> Iterator[Row]:
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return measure_on("cuda:0", scale)
    return (Row(title, "GB/s", {}, absent={OURS: "not run: needs a GPU and torch"}) for title in _TITLES)


def measure_on(device_name: str, scale: Scale) -> Iterator[Row]:
    """On "cpu", which is for checking this code, the same copier runs without pinning."""
    import torch

    from kvpool.vllm.device import Move, Pages, StagedCopier, pin

    device, random = torch.device(device_name), np.random.default_rng(0)
    count, slots = scale.call_bytes // _SLOT_BYTES, scale.pool_bytes // _SLOT_BYTES
    with open(os.memfd_create("pool"), "wb") as file:
        file.truncate(scale.pool_bytes)
        mapping = Mapping(file.fileno(), scale.pool_bytes)
    if device.type == "cuda":
        pin(mapping, threading.Event(), device)
    pool = mapping.memory.reshape(slots, _SLOT_BYTES)
    layers = [torch.randint(-128, 128, (slots, _PAGE_BYTES), dtype=torch.int8, device=device) for _ in range(_LAYERS)]
    pages, copier = Pages(layers), StagedCopier(device, _SLOT_BYTES)
    on_host = torch.zeros(scale.call_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    on_device = torch.zeros(scale.call_bytes, dtype=torch.uint8, device=device)

    def speed(copy: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        copy()
        torch.get_device_module(device).synchronize()
        return scale.call_bytes / (time.perf_counter() - start) / 1e9

    def scattered(copy: Callable[..., None]) -> float:
        move = Move(pages, random.choice(slots, count, replace=False), random.choice(slots, count, replace=False))
        pool[move.slots] = np.frombuffer(random.bytes(scale.call_bytes), np.uint8).reshape(count, -1)
        result = speed(lambda: copy(pool, [move], copier.mark()))
        gathered = torch.cat([layer[move.blocks] for layer in layers], dim=1).cpu().numpy().view(np.uint8)
        require(np.array_equal(gathered, pool[move.slots]), "The device copy gave wrong bytes.")
        return result

    saves = {OURS: lambda: scattered(copier.save), _LIMIT: lambda: speed(lambda: on_host.copy_(on_device))}
    loads = {OURS: lambda: scattered(copier.load), _LIMIT: lambda: speed(lambda: on_device.copy_(on_host))}
    for title, trials in zip(_TITLES, (saves, loads), strict=True):
        yield Row(title, "GB/s", interleave(trials, scale.rounds), [Check(_LIMIT, at_least=0.9)])
