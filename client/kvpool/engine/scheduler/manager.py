"""The scheduler's side of vLLM's offloading interface: answer its lookups, and turn its loads into read leases.

Saves do not come this way: see `offers` and `saves`. Until `open` is called, and while the sidecar is away, every
lookup misses.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import RequestOffloadState
from vllm.v1.kv_offload.base import (
    LookupResult,
    OffloadingManager,
    OffloadKey,
    OffloadPolicy,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
)

from kvpool.engine.copies.jobs import JobSlots
from kvpool.engine.scheduler.pool_handle import PoolHandle, StepBudget
from kvpool.engine.scheduler.prefill_decode import PrefillDecodeSide
from kvpool.engine.scheduler.saves import RequestSaves, SaveQueue
from kvpool.engine.scheduler.search import Match, Search, head_first
from kvpool.protocol.keys import KeyMaker, Keys
from kvpool.protocol.messages import Identity
from kvpool.session.mapping import Grant
from kvpool.session.session import Session


@dataclass(eq=False)
class TrackedRequest:
    """What the pool is doing for one request."""

    status: RequestOffloadState
    handover: PrefillDecodeSide
    save_limit: int | None  # in tokens
    chain: RequestSaves
    search: Search | None = None


class PoolManager(OffloadingManager):
    saves: SaveQueue  # set by the connector: it needs the scheduler that vLLM builds around this manager

    def __init__(self) -> None:
        self.retired = False
        self.pool: PoolHandle | None = None
        self.requests: dict[str, TrackedRequest] = {}  # those that have not finished
        self._numbers = itertools.count()  # a client may use a request's id again
        self._searching = StepBudget()
        self._reading: dict[TrackedRequest, Grant | None] = {}
        self._origin: str | None = None

    @property
    def origin(self) -> str | None:
        """The name of the model that this engine runs, if that is known."""
        return None if self.retired else self._origin

    def open(self, session: Session, identity: Identity) -> None:
        """May be called from another thread."""
        self._origin = identity.origin
        maker = KeyMaker(identity.fingerprint, identity.block_bytes)
        self.pool = self.saves.pool = PoolHandle(session, maker, identity.block_bytes)

    def track(self, status: RequestOffloadState, handover: PrefillDecodeSide, save_limit: int | None) -> None:
        """A request that is not tracked neither loads nor saves."""

        def on_saved(keys: Keys) -> None:
            handover.note_saved(keys)
            self.demote(handover)

        progress = TrackedRequest(status, handover, save_limit, RequestSaves(str(next(self._numbers)), on_saved))
        self.requests[status.req.request_id] = progress
        status.req_context.set_state(progress)

    def search(self, request_id: str, start: int, match: Match) -> bool:
        """Return whether `lookup` can now answer for this request."""
        progress, pool = self.requests.get(request_id), self.pool
        if progress is None or pool is None:
            return True
        if self.retired:
            self._drop_search(request_id)
            return True
        progress.search = progress.search or Search(pool.session, pool.maker, progress.status)
        if self._searching.left <= 0:
            return False
        with self._searching.spending():
            return progress.search.advance(start, match)

    def searching_for(self, request_id: str) -> float:
        """Return for how many seconds a request that `search` has put off has been searching."""
        search = self.requests[request_id].search
        assert search is not None
        return search.age()

    def end_search(self, request_id: str, hit_tokens: int) -> None:
        """The request is admitted. If it is preempted later, it searches afresh."""
        if (progress := self.requests.get(request_id)) and progress.search and self.pool:
            self.pool.session.add_stats(misses=progress.search.missing_after(hit_tokens))
            self._drop_search(request_id)

    def is_waiting(self) -> bool:
        """Whether a search or a copy may be under way."""
        return bool(self._reading) or self.saves.need_steps() or any(each.search for each in self.requests.values())

    def demote(self, handover: PrefillDecodeSide) -> None:
        if self.pool and len(keys := handover.take_demoted()):
            self.pool.session.demote(keys)

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        # A save names the whole prefix, hits included: that refreshes them, and under `keeper` moves their keeper.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        progress = self.requests.get(req_context.req_id)
        found = progress and progress.search and key in progress.search.present
        return LookupResult.HIT if found else LookupResult.MISS

    def prepare_load(self, keys: Sequence[OffloadKey], req_context: ReqContext) -> JobSlots:
        progress, pool = self.requests[req_context.req_id], self.pool
        assert pool is not None  # there was a hit
        ordered = head_first(keys, progress.status)
        with self._searching.spending():
            grant = pool.session.pin(pool.maker.derive_each(ordered))
        if grant is None or grant.count < len(keys):  # too late to refuse: the ranks report a failure
            if grant:
                pool.session.release(grant, hit=False)
            self._reading[progress] = None
            return JobSlots(None, np.zeros(len(keys), np.intp), pool.block_bytes)
        self._reading[progress] = grant
        slot_of = dict(zip(ordered, grant.slots.tolist(), strict=True))
        return JobSlots(grant, np.array([slot_of[key] for key in keys], np.intp), pool.block_bytes)

    def complete_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> None:
        progress, pool = req_context.get_state(TrackedRequest), self.pool  # its request may have finished
        assert pool is not None
        loaded = not progress.status.load_failed
        self._stop_reading(progress, hit=loaded)
        if not loaded:
            pool.session.add_stats(misses=len(keys))

    def prepare_store(self, *offer: Any, **named: Any) -> None:
        raise AssertionError("vLLM is told that this manager only reads.")

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._drop_search(req_context.req_id)
        if progress := self.requests.pop(req_context.req_id, None):
            self.saves.finish(progress.chain)

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        self._searching = StepBudget()

    def has_pending_work(self) -> bool:
        return self.saves.need_steps()

    def reset_cache(self) -> None:
        """vLLM forgets the loads under way. That is safe, since ranks check a read afterwards."""
        self.saves.void()
        for request_id in self.requests:
            self._drop_search(request_id)
        for progress in list(self._reading):
            self._stop_reading(progress, hit=False)
        if self.pool:
            self.pool.session.reset()

    def shutdown(self) -> None:
        if self.pool:
            self.pool.session.close()

    def _drop_search(self, request_id: str) -> None:
        if (progress := self.requests.get(request_id)) and progress.search:
            progress.search.close()
            progress.search = None

    def _stop_reading(self, progress: TrackedRequest, *, hit: bool) -> None:
        if (grant := self._reading.pop(progress)) and self.pool:
            self.pool.session.release(grant, hit=hit)
