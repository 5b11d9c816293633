"""Pass the calls of vLLM's offloading scheduler on to the `PoolManager`. The connector itself ends loads and
requests, and saves go another way: `save_collector`.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.kv_offload.base import (
    LookupResult,
    OffloadingManager,
    OffloadKey,
    OffloadPolicy,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
)

from kvpool.engine.job_slots import JobSlots
from kvpool.engine.scheduler.manager import PoolManager


class ManagerAdapter(OffloadingManager):
    target: PoolManager  # set by the connector: it needs the scheduler that vLLM builds around this object

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        # A save names the whole prefix, hits included: that refreshes them, and under `keeper` moves their keeper.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        request = self.target.requests.get(req_context.req_id)
        found = request and request.search and key in request.search.present
        return LookupResult.HIT if found else LookupResult.MISS

    def prepare_load(self, keys: Sequence[OffloadKey], req_context: ReqContext) -> JobSlots:
        """vLLM hands the result to the ranks' workers, and does not look into it."""
        return self.target.start_load(self.target.requests[req_context.req_id], keys)

    def prepare_store(self, *offer: Any, **named: Any) -> None:
        raise AssertionError("vLLM is told that this manager only reads.")

    def on_schedule_end(self, context: ScheduleEndContext) -> bool:
        self.target.end_step()
        return False  # the connector says itself whether work is pending

    def reset_cache(self) -> None:
        self.target.reset()

    def shutdown(self) -> None:
        self.target.close()
