"""Track the requests that use the pool: search for their prefixes, lease what they load, and choose what they save.

A request goes through `track`, `search` at each step until that has an answer, `start_load` and `end_load` if there is
a hit, `end_search` once it is admitted, and `finish`. The first few that must queue for the engine begin their search
early, by `prefetch`. A request that is not tracked neither loads nor saves. Until `open` is called, and while the
sidecar is away, every search finds nothing. A request that is admitted without a search for such a cause is counted
once, in `bypassed`.

Invariant: each read lease is released once, when its load ends or the pool is reset. That may be after its request
has finished.
"""

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kvpool.engine.job_slots import JobSlots
from kvpool.engine.scheduler.loras import LoraUse
from kvpool.engine.scheduler.pool_handle import Clock, PoolHandle, StepBudget
from kvpool.engine.scheduler.prefill_decode import PrefillDecodeSide
from kvpool.engine.scheduler.prefill_speed import PrefillSpeed
from kvpool.engine.scheduler.saves import DeviceBlock, RequestSaves, Save, SaveQueue
from kvpool.engine.scheduler.search import Match, Search, Skipped
from kvpool.engine.scheduler.view import NULL_BLOCK, BlockKey, RequestView, head_first
from kvpool.protocol.bypass import Bypass
from kvpool.protocol.keys import KeyMaker, Keys
from kvpool.protocol.messages import Identity
from kvpool.session.bypass_counts import BypassCounts
from kvpool.session.mapping import Grant
from kvpool.session.session import Session

MAX_AWAITED_PULLS = 4096  # an aborted request is never pulled, and nothing says so
MAX_PREFETCHES = 8

_PREFETCHED_SHARE = 0.25  # of the pool, for all of its engines together, since those blocks are leased


@dataclass(eq=False)
class TrackedRequest:
    """What the pool is doing for one request."""

    view: RequestView
    side: PrefillDecodeSide
    save_limit: int | None  # the token after which nothing is saved
    saves: RequestSaves
    lora: LoraUse | None
    search: Search | None = None
    hit_tokens: int = 0  # at its last admission
    load_began: float = 0.0

    def save_nothing_after(self, token: int) -> None:
        self.save_limit = token if self.save_limit is None else min(token, self.save_limit)

    def make_save(self, blocks: Mapping[BlockKey, int]) -> Save:
        """`blocks` has the device block of each key, or the null block if its bytes are gone."""
        save, position = Save(self.saves, {}), self.view.position
        for key in head_first(list(blocks), self.view):
            if blocks[key] == NULL_BLOCK:
                save.lost.append(key)
            else:
                save.sources[key] = DeviceBlock(position(key), blocks[key])
        return save


class PoolManager:
    def __init__(self, saves: SaveQueue, clock: Clock) -> None:
        self.saves = saves
        self.retired = False  # once set, the engine never uses the pool again
        self.pool: PoolHandle | None = None
        self.requests: dict[str, TrackedRequest] = {}  # those that have not finished
        self.bypassed = BypassCounts()
        self.prefill = PrefillSpeed()
        self._clock = clock
        self._queued: dict[str, TrackedRequest] = {}  # those that were never admitted, oldest first
        self._put_off: set[str] = set()  # in this step, by their searches
        self._numbers = itertools.count()  # name requests to the sidecar, since a client may use an id again
        self._budget = StepBudget(clock)
        self._loading: dict[TrackedRequest, Grant | None] = {}
        self._awaiting_pull: dict[str, PrefillDecodeSide] = {}
        self._origin: str | None = None
        self._opening = threading.Lock()
        self._owes_reset = False  # one came before `open`

    # The engine

    @property
    def origin(self) -> str | None:
        """The name of the model that this engine runs, if that is known."""
        return None if self.retired else self._origin

    def open(self, session: Session, identity: Identity) -> None:
        """May be called from another thread."""
        self._origin = identity.origin
        maker = KeyMaker(identity.fingerprint, identity.block_bytes)
        with self._opening:
            if self._owes_reset:
                session.reset()
            self.pool = self.saves.pool = PoolHandle(session, maker, identity.block_bytes)
        if self.retired:
            session.retire()

    def end_step(self) -> None:
        self._budget.renew()
        self._put_off.clear()

    def is_waiting(self) -> bool:
        """Whether a search or a copy may be under way."""
        return bool(self._loading) or self.saves.need_steps() or any(each.search for each in self.requests.values())

    def reset(self) -> None:
        """Forget the pool's blocks, and the loads under way, which is safe since ranks check a read afterwards."""
        self.saves.void()
        for request in self.requests.values():
            _drop_search(request)
        for request in list(self._loading):
            self._release(request, hit=False)
        with self._opening:
            if self.pool:
                self.pool.session.reset()
            else:
                self._owes_reset = True

    def retire(self) -> None:
        self.retired = True
        self.saves.void()
        if self.pool:
            self.pool.session.retire()

    def close(self) -> None:
        if self.pool:
            self.pool.session.close()

    # A request's life

    def track(
        self, view: RequestView, side: PrefillDecodeSide, save_limit: int | None, lora: LoraUse | None
    ) -> TrackedRequest:
        def on_saved(keys: Keys) -> None:
            side.note_saved(keys)
            self._demote(side)

        saves = RequestSaves(str(next(self._numbers)), on_saved, lora.blocks if lora else None)
        request = TrackedRequest(view, side, save_limit, saves, lora)
        self.requests[view.request_id] = self._queued[view.request_id] = request
        return request

    def finish(self, request_id: str) -> None:
        self._queued.pop(request_id, None)
        if request := self.requests.pop(request_id, None):
            _drop_search(request)
            self.saves.finish(request.saves)

    # Loads

    def search(self, request_id: str, start: int, match: Match) -> bool:
        """Return whether the request's search, if it has one, has its answer. If not, ask again in the next step."""
        if (search := self._search_of(request_id)) is None:
            return True
        if not self._budget.is_spent:
            with self._budget.spending():
                if search.advance(start, match):
                    return True
        self._put_off.add(request_id)
        return False

    def queued(self) -> list[str]:
        """Call this once a step is scheduled. Return the requests that are due for a `prefetch`."""
        if not (self._queued and self.pool and self.pool.session.pool_info.can_fetch):
            return []
        contents, due = self.pool.session.contents(), []
        room = _PREFETCHED_SHARE * contents.slots / max(1, self.pool.session.pool_info.engines) if contents else 0
        for name, request in itertools.islice(self._queued.items(), MAX_PREFETCHES):
            blocks = _most_blocks(request.view)
            if blocks <= room and name not in self._put_off:
                room -= blocks
                if request.search is None or request.search.can_prefetch:
                    due.append(name)
        return due

    def prefetch(self, request_id: str, start: int, match: Match) -> None:
        if not self._budget.is_spent and (search := self._search_of(request_id)):
            with self._budget.spending():
                search.prefetch(start, match)

    def search_age(self, request_id: str) -> float:
        """Return for how many seconds a request that `search` has put off has been searching."""
        search = self.requests[request_id].search
        assert search is not None
        return search.age()

    def end_search(self, request_id: str, hit_tokens: int) -> None:
        """The request is admitted. If it is preempted later, it searches afresh."""
        request = self.requests.get(request_id)
        if request is None:
            return
        if self._queued.pop(request_id, None) and (cause := self._bypass(request)):
            self.bypassed.add(cause)
        request.hit_tokens = hit_tokens
        if (search := request.search) and self.pool:
            session, (misses, asked, found) = self.pool.session, search.outcome(hit_tokens)
            session.add_stats(misses=misses, skipped_fetches=search.skipped_blocks, asked=asked, found=found)
            if search.skipped is Skipped.SLOW:
                search.probe()
            if (slow := search.found_peers_slow) is not None:
                session.note_peers_slow(slow)
            if search.skipped or session.peers_are_slow:
                request.side.keep_prompt()
            _drop_search(request)

    def start_load(self, request: TrackedRequest, keys: Sequence[BlockKey]) -> JobSlots:
        """Lease the blocks of a hit. If some have gone since the search, the ranks are told to fail the load."""
        assert self.pool is not None  # there was a hit
        pool = self.pool.for_lora(request.saves.lora)
        ordered, request.load_began = head_first(keys, request.view), self._clock()
        with self._budget.spending():
            grant = pool.session.lease_for_read(pool.maker.derive_each(ordered))
        if grant is None or grant.count < len(keys):  # too late to refuse: the engine has allocated for the hit
            if grant:
                pool.session.release(grant, hit=False)
            self._loading[request] = None
            return JobSlots(None, np.zeros(len(keys), np.intp), pool.block_bytes)
        self._loading[request] = grant
        slot_of = dict(zip(ordered, grant.slots.tolist(), strict=True))
        slots = np.array([slot_of[key] for key in keys], np.intp)
        return JobSlots(grant, slots, pool.block_bytes, request.lora.expected if request.lora else None)

    def end_load(self, request: TrackedRequest, blocks: int) -> None:
        assert self.pool is not None
        failed = request.view.load_failed
        self._release(request, hit=not failed)
        if failed:
            self.pool.session.add_stats(misses=blocks)

    def _search_of(self, request_id: str) -> Search | None:
        request, pool = self.requests.get(request_id), self.pool
        if request is None or pool is None:
            return None
        if self.retired or (request.lora and request.lora.bypass):
            _drop_search(request)
        elif request.search is None:
            request.search = Search(pool.for_lora(request.saves.lora), request.view, self.prefill, self._clock)
        return request.search

    def _bypass(self, request: TrackedRequest) -> Bypass | None:
        if self.retired:
            return Bypass.ENGINE_RETIRED
        if self.pool is None:
            return Bypass.ENGINE_STARTING
        if request.lora and request.lora.bypass:
            return request.lora.bypass
        return None if self.pool.session.attachment.connection else Bypass.SIDECAR_AWAY

    def _release(self, request: TrackedRequest, *, hit: bool) -> None:
        grant = self._loading.pop(request)
        if grant and self.pool:
            seconds = self._clock() - request.load_began
            self.pool.session.release(grant, hit=hit, seconds=seconds, tokens=request.hit_tokens)

    # Saves

    def keys_to_save(self, request: TrackedRequest, offered: Sequence[BlockKey]) -> list[BlockKey]:
        """Leave out what the other side of a split saves, and what lies past the request's limit."""
        if request.lora and request.lora.blocks.spoiled:
            return []
        decode_share = self.pool.session.pool_info.decode_share if self.pool else None
        own, position = request.side.own_part(offered, request.view, decode_share), request.view.position
        return [key for key in own if request.save_limit is None or position(key) <= request.save_limit]

    def await_pull(self, request: TrackedRequest) -> None:
        """Remember a request on the prefill side, also past its end, until `note_pulled`."""
        self._awaiting_pull[request.view.request_id] = request.side
        if len(self._awaiting_pull) > MAX_AWAITED_PULLS:
            del self._awaiting_pull[next(iter(self._awaiting_pull))]

    def note_pulled(self, request_id: str) -> None:
        if side := self._awaiting_pull.pop(request_id, None):
            side.pulled = True
            self._demote(side)

    def _demote(self, side: PrefillDecodeSide) -> None:
        if self.pool is None:
            return
        keys = side.take_demoted()
        if len(keys):
            self.pool.session.demote(keys)


def _most_blocks(request: RequestView) -> int:
    """That a hit would load."""
    tokens = request.num_tokens
    groups = request.cache.groups
    return sum(each.blocks_to_load(tokens) if each.blocks_to_load else tokens // each.block_tokens for each in groups)


def _drop_search(request: TrackedRequest) -> None:
    if request.search:
        request.search.close()
        request.search = None
