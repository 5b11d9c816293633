"""Pass the calls of vLLM's offloading scheduler on to the `PoolManager`. Saves go another way: `save_collector`."""

from collections.abc import Collection, Sequence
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
from kvpool.engine.scheduler.manager import PoolManager, TrackedRequest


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
        request = self.target.requests[req_context.req_id]
        req_context.set_state(request)  # when the load ends, the request may have finished and another have its id
        return self.target.start_load(request, keys)

    def complete_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> None:
        self.target.end_load(req_context.get_state(TrackedRequest), len(keys))

    def prepare_store(self, *offer: Any, **named: Any) -> None:
        raise AssertionError("vLLM is told that this manager only reads.")

    def on_request_finished(self, req_context: ReqContext) -> None:
        self.target.finish(req_context.req_id)

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        self.target.end_step()

    def has_pending_work(self) -> bool:
        return self.target.saves.need_steps()

    def reset_cache(self) -> None:
        self.target.reset()

    def shutdown(self) -> None:
        self.target.close()
