"""Up to 0.33 the scheduler has no method that chooses the next waiting request, and keeps fewer records of its loads.

It admits requests while fewer than `max_num_active_reqs` run: first those that hold blocks, and then the others. So
that limit becomes a property, which is lower for the others by the places that loads and searches have taken.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from kvpool.vllm.adapter.scheduler_hooks import hooks_of
from kvpool.vllm.releases.v0_34 import connector as newer

_LIMIT = "max_num_active_reqs"


class Hooks(newer.Hooks):
    wrapped = (*(name for name in newer.Hooks.wrapped if name != "_next_waiting_queue"), "_update_request_as_session")

    def __init__(self, cache: KVCacheManager, **named: Any) -> None:
        super().__init__(cache, **named)
        _replace_limit()

    def cancel_reservation(self, scheduler: Scheduler, request: Request) -> None:
        scheduler._inflight_prefills.discard(request)

    def forget_aborted_load(self, scheduler: Scheduler, request_id: str) -> None:
        """The scheduler keeps no list of them."""

    def _update_request_as_session(
        self, scheduler: Scheduler, update: Callable[..., None], request: Request, *args: Any
    ) -> None:
        """More streamed input replaces a request's last token, and 0.31 keeps a hash that covers the old one."""
        del request.block_hashes[request.num_computed_tokens // scheduler.hash_block_size :]
        update(request, *args)


@functools.cache
def _replace_limit() -> None:
    def get_limit(scheduler: Scheduler) -> int:
        limit: int = vars(scheduler)[_LIMIT]
        hooks = hooks_of(scheduler)
        return limit - hooks.places_taken(scheduler) if hooks and not scheduler.kv_holding_waiting else limit

    def set_limit(scheduler: Scheduler, limit: int) -> None:
        vars(scheduler)[_LIMIT] = limit

    setattr(Scheduler, _LIMIT, property(get_limit, set_limit))
