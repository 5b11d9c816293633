"""Reach the other data parallel ranks of a mixture of experts, for `weights.agreement`.

Their engine cores share a store. vLLM shows it to no connector, so it is taken as the core's loop begins.
"""

import functools
import time
from concurrent.futures import Future
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core import DPEngineCoreProc

from kvpool.engine.stand_down import Unsupported
from kvpool.engine.weights import agreement


def shares_experts(config: VllmConfig) -> bool:
    """The ranks of a dense model each believe to be the only one."""
    return bool(config.parallel_config.data_parallel_size > 1)


class ExpertGroup:
    """Make this while the engine core starts."""

    def __init__(self, config: VllmConfig) -> None:
        self._parallel, self._store = config.parallel_config, _store_of_core()

    def check_same_model(self, name: str) -> None:
        """Waits for the core's loop, and for the other ranks to read their weights."""
        try:
            store = self._store.result(agreement.PATIENCE_SECONDS)
        except TimeoutError:
            raise Unsupported("The data parallel ranks cannot compare their models. Use `vllm serve`.") from None
        rank, ranks = self._parallel.data_parallel_rank, self._parallel.data_parallel_size
        agreement.check_same_model(store, name, rank=rank, ranks=ranks, sleep=time.sleep)


@functools.cache
def _store_of_core() -> Future[Any]:
    """Such a core has a process to itself."""
    store, run = Future[Any](), DPEngineCoreProc.run_busy_loop

    @functools.wraps(run)
    def run_busy_loop(core: DPEngineCoreProc) -> Any:
        if not store.done():
            store.set_result(core.dp_store)
        return run(core)

    DPEngineCoreProc.run_busy_loop = run_busy_loop
    return store
