"""Route methods of vLLM's classes to the hooks of the engine that they are called for.

A class is wrapped for the whole process, which may have several engines, and some with no pool. A connector is shown
only its engine's cache manager, so that is what tells them apart. Nothing here keeps an engine alive.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from vllm.v1.core.kv_cache_manager import KVCacheManager

Hooks = TypeVar("Hooks")


class Wrapper(Generic[Hooks]):
    """A wrapped method calls the hook of the same name, with vLLM's object, its bound method and the arguments."""

    def __init__(self, target: type, scheduler_of: Callable[[Any], Any]) -> None:
        self._target, self._scheduler_of = target, scheduler_of
        self._wrapped: set[str] = set()
        self._by_cache: weakref.WeakKeyDictionary[KVCacheManager, weakref.ref[Hooks]] = weakref.WeakKeyDictionary()

    def route(self, names: Iterable[str], cache: KVCacheManager, hooks: Hooks) -> None:
        for name in set(names) - self._wrapped:
            setattr(self._target, name, self._wrap(name, getattr(self._target, name)))
            self._wrapped.add(name)
        self._by_cache[cache] = weakref.ref(hooks)

    def hooks_of(self, owner: Any) -> Hooks | None:
        """Return None for an engine with no pool."""
        scheduler = self._scheduler_of(owner)
        reference = None if scheduler is None else self._by_cache.get(scheduler.kv_cache_manager)
        return reference() if reference else None

    def _wrap(self, name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(theirs)  # vLLM decodes the arguments of a call to its core by the signature
        def method(owner: Any, /, *args: Any, **named: Any) -> Any:
            hooks = self.hooks_of(owner)
            if hooks is None:
                return theirs(owner, *args, **named)
            return getattr(hooks, name)(owner, functools.partial(theirs, owner), *args, **named)

        return method


def scheduler_of_core(core: Any) -> Any:
    """A core has no scheduler yet in its first calls."""
    return getattr(core, "scheduler", None)
