"""The scheduler's side: turn vLLM's loads and stores into leases on the pool.

Invariant: a lease ends only when every rank has reported its job, also after a reset of the cache.
Until `open` is called, and while the sidecar is away, every lookup misses and every store is dropped.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import RequestOffloadState
from vllm.v1.kv_offload.base import (
    LookupResult,
    OffloadingManager,
    OffloadKey,
    OffloadPolicy,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
    StoreTrigger,
)

from kvpool._keys import Indices, KeyMaker, Keys
from kvpool._mapping import Grant
from kvpool._session import Session
from kvpool._wire import Identity
from kvpool.vllm.checkpoints import DecodeCheckpoints
from kvpool.vllm.handover import Handover
from kvpool.vllm.search import Match, Search, head_first
from kvpool.vllm.worker import Transfer

STEP_SECONDS = 0.25  # of a step for searches and their leases, and as much for saves

_NO_SLOTS: Indices = np.empty(0, np.intp)


class Pool(NamedTuple):
    session: Session
    maker: KeyMaker
    block_bytes: int


class Write(NamedTuple):
    grant: Grant
    new_keys: Keys


class Budget:
    """A step makes a call for each request, so a sidecar that is slow but misses no deadline could stall them all."""

    def __init__(self) -> None:
        self.left = STEP_SECONDS

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.left -= time.monotonic() - start


@dataclass
class Progress:
    """What the pool is doing for one request."""

    status: RequestOffloadState
    handover: Handover
    save_limit: int | None  # in tokens
    search: Search | None = None
    reading: Grant | None = None
    saved: list[list[OffloadKey]] = field(default_factory=list)  # the keys that each save named, less checkpoints
    open_jobs: int = 0
    has_claims: bool = False
    finished: bool = False


class PoolManager(OffloadingManager):
    checkpoints: DecodeCheckpoints  # set by the connector: it needs the configuration that vLLM derives later

    def __init__(self) -> None:
        self.retired = False
        self._searching, self._saving = Budget(), Budget()
        self._pool: Pool | None = None
        self._requests: dict[str, Progress] = {}
        self._writes: dict[tuple[str, OffloadKey], Write] = {}  # by the job's request and first key
        self._being_written: set[OffloadKey] = set()
        self._cut_off: list[Grant] = []  # writes whose jobs a reset has dropped, and which ranks may still run

    def open(self, session: Session, identity: Identity) -> None:
        """May be called from another thread."""
        self._pool = Pool(session, KeyMaker(identity.fingerprint, identity.block_bytes), identity.block_bytes)

    def track(self, status: RequestOffloadState, handover: Handover, save_limit: int | None) -> None:
        """A request that is not tracked neither loads nor saves."""
        self._requests[status.req.request_id] = Progress(status, handover, save_limit)

    def search(self, request_id: str, start: int, match: Match) -> bool:
        """Return whether `lookup` can now answer for this request."""
        progress, pool = self._requests.get(request_id), self._pool
        if progress is None or pool is None or progress.handover.decode_side:
            return True
        if self.retired:
            self._drop_search(progress)
            return True
        if self._searching.left <= 0:
            return False
        progress.search = progress.search or Search(pool.session, pool.maker, progress.status)
        with self._searching.spending():
            return progress.search.advance(start, match)

    def end_search(self, request_id: str, hit_tokens: int) -> None:
        """The request is admitted. If it is preempted later, it searches afresh."""
        if (progress := self._requests.get(request_id)) and progress.search and self._pool:
            self._pool.session.tally(misses=progress.search.missing_after(hit_tokens))
            self._drop_search(progress)

    def is_waiting(self) -> bool:
        """Whether a search or a copy may be under way."""
        return any(progress.search or progress.open_jobs for progress in self._requests.values())

    def demote(self, handover: Handover) -> None:
        if self._pool and len(keys := handover.take_demoted()):
            self._pool.session.demote(keys)

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        # A save names the whole prefix, hits included: that refreshes them, and under `keeper` moves their keeper.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        progress = self._requests.get(req_context.req_id)
        found = progress and progress.search and key in progress.search.present
        return LookupResult.HIT if found else LookupResult.MISS

    def prepare_load(self, keys: Sequence[OffloadKey], req_context: ReqContext) -> Transfer:
        progress, pool = self._requests[req_context.req_id], self._pool
        assert pool is not None  # there was a hit
        progress.open_jobs += 1
        ordered = head_first(keys, progress.status)
        with self._searching.spending():
            grant = pool.session.pin(pool.maker.derive_each(ordered))
        if grant is None or grant.count < len(keys):  # too late to refuse: the ranks report a failure
            if grant:
                pool.session.release(grant, hit=False)
            return Transfer(None, np.zeros(len(keys), np.intp), pool.block_bytes)
        progress.reading = grant
        slot_of = dict(zip(ordered, grant.slots.tolist(), strict=True))
        return Transfer(grant, np.array([slot_of[key] for key in keys], np.intp), pool.block_bytes)

    def complete_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> None:
        progress, pool = self._requests[req_context.req_id], self._pool
        assert pool is not None
        progress.open_jobs -= 1
        loaded = not progress.status.load_failed
        self._stop_reading(progress, hit=loaded)
        if not loaded:
            pool.session.tally(misses=len(keys))
        self._settle(progress)

    def prepare_store(
        self, keys: Sequence[OffloadKey], req_context: ReqContext, *, trigger: StoreTrigger
    ) -> PrepareStoreOutput:
        nothing = PrepareStoreOutput([], Transfer(None, _NO_SLOTS, 0), [])  # None would be offered again at each step
        progress, pool = self._requests.get(req_context.req_id), self._pool
        if progress is None or pool is None or self.retired or self._saving.left <= 0:
            return nothing
        own = progress.handover.own_part(keys, progress.status, pool.session.terms.decode_share)
        if progress.save_limit is not None:
            own = [key for key in own if req_context.get_offload_key_position(key) <= progress.save_limit]
        if trigger is StoreTrigger.ON_HANDOFF:  # each request must claim a state itself, even one that another writes
            unwritten = [key for key in own if (req_context.req_id, key) not in self._writes]
        else:
            unwritten = [key for key in own if key not in self._being_written]
        ordered = head_first(unwritten, progress.status)
        if not ordered:
            return nothing
        checkpoint = self.checkpoints.mark(ordered, req_context) if trigger is StoreTrigger.ON_HANDOFF else None
        pool_keys = pool.maker.derive_each(ordered)
        with self._saving.spending():
            grant = pool.session.reserve(pool_keys, checkpoint)
        if grant is None:
            return nothing
        if checkpoint is None:
            progress.saved.append(ordered)
        else:
            progress.has_claims = True
        if not len(grant.new):
            pool.session.commit_soon(grant)
            return nothing
        slot_of = {ordered[at]: slot for at, slot in zip(grant.new.tolist(), grant.slots.tolist(), strict=True)}
        new = [key for key in keys if key in slot_of]  # vLLM lists the source blocks in the order that it offered
        self._writes[req_context.req_id, new[0]] = Write(grant, pool_keys[grant.new])
        self._being_written.update(new)
        progress.open_jobs += 1
        slots = np.array([slot_of[key] for key in new], np.intp)
        return PrepareStoreOutput(new, Transfer(grant, slots, pool.block_bytes), [])

    def complete_store(
        self, keys: Sequence[OffloadKey], req_context: ReqContext, *, trigger: StoreTrigger, success: bool = True
    ) -> None:
        progress, pool = self._requests[req_context.req_id], self._pool
        write = self._writes.pop((req_context.req_id, keys[0]))
        assert pool is not None
        self._being_written.difference_update(keys)
        progress.open_jobs -= 1
        if success:
            pool.session.commit_soon(write.grant)
            progress.handover.note_saved(write.new_keys)
            self.demote(progress.handover)
        else:
            pool.session.abort(write.grant)
        self._settle(progress)

    def on_request_finished(self, req_context: ReqContext) -> None:
        if progress := self._requests.get(req_context.req_id):
            progress.finished = True
            self._drop_search(progress)
            self._settle(progress)

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        self._searching, self._saving = Budget(), Budget()

    def reset_cache(self) -> None:
        """vLLM forgets the jobs under way. Ranks check a read afterwards, but a write keeps its slots until it ends."""
        self._cut_off += [write.grant for write in self._writes.values()]
        self._writes.clear()
        self._being_written.clear()
        for progress in list(self._requests.values()):
            progress.open_jobs = 0
            progress.saved.clear()
            self._drop_search(progress)
            self._stop_reading(progress, hit=False)
            self._settle(progress)
        if self._pool:
            self._pool.session.reset()

    def on_reset_flushed(self) -> None:
        while self._pool and self._cut_off:
            self._pool.session.abort(self._cut_off.pop())

    def shutdown(self) -> None:
        if self._pool:
            self._pool.session.close()

    def _drop_search(self, progress: Progress) -> None:
        if progress.search:
            progress.search.close()
            progress.search = None

    def _stop_reading(self, progress: Progress, *, hit: bool) -> None:
        if self._pool and progress.reading:
            self._pool.session.release(progress.reading, hit=hit)
            progress.reading = None

    def _settle(self, progress: Progress) -> None:
        """Forget a finished request once vLLM will report no more jobs of it."""
        if not progress.finished or progress.open_jobs:
            return
        request_id = progress.status.req.request_id
        del self._requests[request_id]
        if self._pool and progress.has_claims:
            self._pool.session.end_claims(request_id)
        if self._pool and len(progress.saved) > 1 and self._saving.left > 0:
            with self._saving.spending():
                self._refresh(self._pool, progress)

    def _refresh(self, pool: Pool, progress: Progress) -> None:
        """Saves go from head to tail, so the head would be reclaimed first, leaving the rest useless. Reverse that."""
        named = list(dict.fromkeys(key for save in progress.saved for key in save))
        keys = pool.maker.derive_each(head_first(named, progress.status))
        if grant := pool.session.pin(keys):
            pool.session.release(grant, hit=False)
