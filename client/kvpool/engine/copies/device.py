"""Execute plans on the engine's device, after the work that the engine has queued. Needs torch and numpy alone.

Every call returns, or raises, only when it no longer touches the device or the pool. So callers run saves on one
thread, and loads and zeroing on another. Those threads do nothing else: on a GPU, each stays on a stream of its own.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from kvpool.engine.copies import host_copy
from kvpool.engine.copies.cuda_driver import CudaDriver
from kvpool.engine.copies.pinning import Pinner
from kvpool.engine.copies.plan import Plan
from kvpool.engine.stand_down import Unsupported
from kvpool.protocol.keys import Indices
from kvpool.session.mapping import Mapping

Blocks = Sequence[tuple[Sequence[torch.Tensor], Indices]]  # (blocks, page bytes) tensors, and rows of each of them


class Kernels(Protocol):
    """Each call queues a plan that is not empty on the current stream."""

    name: str

    def save(self, plan: Plan) -> None: ...

    def load(self, plan: Plan, *, pinned: bool) -> None: ...


class DriverKernels:
    """The driver call that vLLM's batch copy makes, for tests and benchmarks where vLLM is not installed."""

    name = "the driver's cuMemcpyBatchAsync"

    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver

    def save(self, plan: Plan) -> None:
        self._driver.copy_batch(plan, torch.cuda.current_stream().cuda_stream, any_source_order=False)

    def load(self, plan: Plan, *, pinned: bool) -> None:
        self._driver.copy_batch(plan, torch.cuda.current_stream().cuda_stream, any_source_order=True)


class HostCopier:
    """For an engine on a CPU, whose work is done by the time that it submits a job."""

    def mark(self) -> None:
        return None

    def save(self, plan: Plan, after: object) -> None:
        host_copy.execute(plan)

    def load(self, plan: Plan, mapping: Mapping, after: object) -> None:
        host_copy.execute(plan)

    def zero(self, blocks: Blocks, after: object) -> None:
        _zero(blocks)


class CudaCopier:
    def __init__(self, device: torch.device, driver: CudaDriver, kernels: Kernels) -> None:
        self.kernels = kernels
        self._device, self._driver, self._pinner = device, driver, Pinner(driver)
        self._saving, self._loading = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._thread = threading.local()

    def mark(self) -> Any:
        """Call this on the engine's thread. A copy that is given the result follows all work queued there so far."""
        return _record(torch.cuda.current_stream(self._device))

    def pin(self, mapping: Mapping, wanted: Callable[[], bool]) -> None:
        self._pinner.pin(mapping, wanted)

    def save(self, plan: Plan, after: Any) -> None:
        if len(plan.sizes):
            self._run(self._saving, after, lambda: self.kernels.save(plan))

    def load(self, plan: Plan, mapping: Mapping, after: Any) -> None:
        if len(plan.sizes):
            # No copy leaves its piece, so one that starts in pinned memory ends there.
            pinned = bool(plan.sources.max() < self._pinner.pinned_end(mapping))
            self._run(self._loading, after, lambda: self.kernels.load(plan, pinned=pinned))

    def zero(self, blocks: Blocks, after: Any) -> None:
        self._run(self._loading, after, lambda: _zero(blocks))

    def _run(self, stream: Any, after: Any, queue_work: Callable[[], None]) -> None:
        if getattr(self._thread, "stream", None) is not stream:
            torch.cuda.set_stream(stream)  # and its device, for this thread alone
            self._driver.adopt_thread()
            self._thread.stream = stream
        # The thread waits, not the stream: behind a waiting stream, a copy from memory that is not pinned would spin
        # on a core for the rest of the model's step.
        after.synchronize()
        try:
            queue_work()
        finally:  # also after an error: no copy may be under way once its lease ends
            _record(stream).synchronize()


Copier = HostCopier | CudaCopier


def copier_for(device: torch.device, make_kernels: Callable[[CudaDriver], Kernels]) -> Copier:
    """`make_kernels` is called only for a GPU."""
    if device.type == "cpu":
        return HostCopier()
    try:
        driver = CudaDriver(device.index)
    except OSError as error:  # torch calls AMD's devices `cuda` too
        raise Unsupported(f"kvpool copies from a GPU through NVIDIA's driver, which did not load: {error}") from error
    return CudaCopier(device, driver, make_kernels(driver))


def _record(stream: Any) -> Any:
    event = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps, where by default it would spin
    event.record(stream)
    return event


def _zero(blocks: Blocks) -> None:
    """By torch and not by a plan, since planning or the batch copy may be what has just failed."""
    with torch.inference_mode():  # vLLM allocates the cache in this mode
        for layers, numbers in blocks:
            rows = torch.from_numpy(numbers).to(layers[0].device)
            for layer in layers:
                layer.index_fill_(0, rows, 0)
