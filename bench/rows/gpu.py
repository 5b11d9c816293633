"""The connector's device copy against one pinned cudaMemcpy. Needs torch and numpy alone, in this environment.

`python -m bench.rows.gpu` prints these rows by themselves.
"""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from bench.report import table
from bench.results import OURS, Check, Row, interleave, require
from bench.scale import FULL, Scale

_LIMIT = "cudaMemcpy"


class ModelShape(NamedTuple):
    name: str
    layers: int
    page_bytes: int  # 16 tokens, K and V, this rank's heads, 128 numbers each, bfloat16

    def title(self, way: str) -> str:
        return f"GPU {way}, {self.name}: {self.layers} layers, pages of {self.page_bytes >> 10} KiB"


MODELS = [ModelShape("Llama 8B", 32, 16 * 2 * 8 * 128 * 2), ModelShape("Llama 70B at TP 8", 80, 16 * 2 * 1 * 128 * 2)]


def measure(scale: Scale) -> Iterator[Row]:
    for model in MODELS:
        if _has_gpu():
            yield from measure_on("cuda:0", model, scale)
        else:
            for way in ("save", "load"):
                yield Row(model.title(way), "GB/s", {}, absent={OURS: "not run: needs a GPU and torch"})


def measure_on(device_name: str, model: ModelShape, scale: Scale) -> Iterator[Row]:
    """On "cpu", which is for checking this code, the same plans run in host memory."""
    import torch

    from harness.gpu.copiers import copier_for
    from harness.gpu.pools import Pool
    from kvpool.engine.copies.device import CudaCopier
    from kvpool.engine.copies.plan import Page, Planner

    device, random, width = torch.device(device_name), np.random.default_rng(0), model.layers * model.page_bytes
    count, slots = scale.call_bytes // width, scale.pool_bytes // width
    shape = (slots, model.page_bytes)
    layers = [torch.randint(-128, 128, shape, dtype=torch.int8, device=device) for _ in range(model.layers)]
    pool, copier = Pool(slots, width), copier_for(device, model.page_bytes)
    if isinstance(copier, CudaCopier):
        copier.pin(pool.mapping, lambda: True)
        print(f"{model.name}: plans go through {copier.kernels.name}.", file=sys.stderr)
    planner = Planner([[Page(layer * model.page_bytes, model.page_bytes) for layer in range(model.layers)]])
    on_host = torch.zeros(count * width, dtype=torch.uint8, pin_memory=device.type == "cuda")
    on_device = torch.zeros(count * width, dtype=torch.uint8, device=device)
    api = torch.get_device_module(device)

    def speed(copy: Callable[[], object]) -> float:
        api.synchronize()
        start = time.perf_counter()
        copy()
        api.synchronize()
        return count * width / (time.perf_counter() - start) / 1e9

    def scattered(*, saving: bool) -> float:
        blocks, places = (random.choice(slots, count, replace=False) for _ in range(2))
        pool.rows[places] = np.frombuffer(random.bytes(count * width), np.uint8).reshape(count, -1)
        moves = [pool.move(layers, blocks, places)]
        before = pool.rows[places]

        def copy(after: object) -> None:
            if saving:
                copier.save(planner.save(moves), after)
            else:
                copier.load(planner.load(moves), pool.mapping, after)

        result = speed(lambda: thread.submit(copy, copier.mark()).result())
        gathered = torch.cat([layer[blocks] for layer in layers], dim=1).cpu().numpy().view(np.uint8)
        require(np.array_equal(gathered, pool.rows[places] if saving else before), "The device copy gave wrong bytes.")
        return result

    saves = {OURS: lambda: scattered(saving=True), _LIMIT: lambda: speed(lambda: on_host.copy_(on_device))}
    loads = {OURS: lambda: scattered(saving=False), _LIMIT: lambda: speed(lambda: on_device.copy_(on_host))}
    for way, trials in (("save", saves), ("load", loads)):
        with ThreadPoolExecutor(1) as thread:  # as in an engine
            samples = interleave(trials, scale.rounds)
        yield Row(model.title(way), "GB/s", samples, [Check(_LIMIT, at_least=0.9)])


def _has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return bool(torch.cuda.is_available())


if __name__ == "__main__":
    if not _has_gpu():
        sys.exit("This needs a CUDA device, and a build of torch for it.")
    print(table(list(measure(FULL))))
