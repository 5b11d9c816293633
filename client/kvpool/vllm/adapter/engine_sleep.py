"""Tell the reset that comes with a sleep from one that a user asks for, so that a sleep keeps the pool's blocks.

Before vLLM gives the cache's memory away it resets its own cache, and by default the connector's too, in case other
weights follow. The pool's keys name the weights, so its blocks stay right either way. A connector is not told why it is
reset, so this module wraps the engine core: its `_reset_caches` serves sleeps and pauses, but not a user's reset. A
sleep may first wait for requests to end, so each one that has begun claims the next such call.

A caller can also put the ranks to sleep behind the scheduler's back, by `collective_rpc`. vLLM then goes on hitting
blocks whose bytes are gone, and they would be saved. So that retires the engine.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.engine.core import EngineCore

from kvpool.vllm.adapter.wrapping import Wrapper, scheduler_of_core

_WRAPPED = ("sleep", "release_kv_cache_memory", "_reset_caches", "collective_rpc")


class EngineSleep:
    """Each of the wrapped methods comes here under its own name, with the core and vLLM's method."""

    def __init__(self, cache: KVCacheManager, *, retire: Callable[[str], None]) -> None:
        self.is_resetting = False  # for a sleep
        self._retire = retire
        self._claims: set[object] = set()
        _wrapper.route(_WRAPPED, cache, self)

    def sleep(self, core: EngineCore, sleep: Callable[..., Any], level: int = 1, *args: Any, **named: Any) -> Any:
        if level < 1:  # only pauses
            return sleep(level, *args, **named)
        return self.release_kv_cache_memory(core, sleep, level, *args, **named)

    def release_kv_cache_memory(self, core: EngineCore, release: Callable[..., Any], *args: Any, **named: Any) -> Any:
        claim, result = object(), None
        self._claims.add(claim)
        try:
            result = release(*args, **named)
        finally:
            if isinstance(result, Future):
                result.add_done_callback(lambda _: self._claims.discard(claim))
            else:
                self._claims.discard(claim)
        return result

    def _reset_caches(self, core: EngineCore, reset: Callable[..., None], *args: Any, **named: Any) -> None:
        self.is_resetting = bool(self._claims and self._claims.pop())
        try:
            reset(*args, **named)
        finally:
            self.is_resetting = False

    def collective_rpc(
        self, core: EngineCore, call: Callable[..., Any], method: object, *args: Any, **named: Any
    ) -> Any:
        if method in ("sleep", "discard"):
            self._retire("The ranks were put to sleep by collective_rpc. Restart the engine, and use its own sleep.")
        return call(method, *args, **named)


_wrapper: Wrapper[EngineSleep] = Wrapper(EngineCore, scheduler_of_core)
