"""Find the longest prefix of one request that the pool can supply, and have the missing part of it fetched.

A search has up to three stages, and the scheduler asks at every step until they are over:

1. Look the request's keys up in the local pool. That reads shared memory, and is all that happens within such a call.
2. If the pool lacks a block that the longest possible hit needs, locate the keys at peers. That is asked only once.
3. If peers have more of what a hit needs, fetch that, and look in the local pool again.

The last two stages have deadlines. When one passes, the search ends with what the local pool has.
"""

from collections.abc import Callable
from itertools import compress

from kvpool.engine.scheduler.pool_handle import Clock, PoolHandle
from kvpool.engine.scheduler.view import BlockKey, RequestView, block_key, head_first
from kvpool.protocol import deadlines
from kvpool.protocol.keys import NO_KEYS, Keys, Mask
from kvpool.session.mapping import Grant
from kvpool.session.session import Pending

# The engine's own matching: how many more tokens every cache group can supply, from the keys in `Search.present`.
Match = Callable[[], int]


class Search:
    def __init__(self, pool: PoolHandle, request: RequestView, clock: Clock) -> None:
        self.present: set[BlockKey] = set()
        self._session, self._maker = pool.session, pool.maker
        self._request, self._clock = request, clock
        self._began = clock()
        self._start = -1  # the token from which `_candidates` were listed
        self._candidates: list[BlockKey] = []
        self._pool_keys: Keys = NO_KEYS  # of the candidates
        self._asked_peers = False
        self._locating: Pending[Mask] | None = None
        self._fetching: Pending[Grant | None] | None = None
        self._deadline = 0.0
        self._held: Grant | None = None  # fetched blocks are the first to be reclaimed, so they are held until loaded

    def advance(self, start: int, match: Match) -> bool:
        """Return whether `present` is now the answer, for a request that has its first `start` tokens."""
        pending = self._locating or self._fetching
        if pending and not pending.done():
            if self._clock() < self._deadline:
                return False
            self._cancel()
        if self._locating:
            listed, self._locating = self._locating.result(), None
            if self._start_fetch(set(compress(self._candidates, listed.tolist())), match):
                return False
        if self._fetching:
            self._held, self._fetching = self._fetching.result(), None
        return self._look_here(start)

    def age(self) -> float:
        return self._clock() - self._began

    def close(self) -> None:
        self._cancel()
        if self._held:
            self._session.release(self._held, hit=False)
            self._held = None

    def missing_after(self, hit: int) -> int:
        """Count the blocks that a complete hit would have loaded beyond this one."""
        return len(self._needed(self._start + hit, self._furthest()))

    def _look_here(self, start: int) -> bool:
        """Asks again each time, since a request may wait long for device memory."""
        if start != self._start:
            self._start, self._candidates = start, self._all_keys_from(start)
            self._pool_keys = self._maker.derive_each(self._candidates)
        if not self._candidates:
            return True
        self.present = set(compress(self._candidates, self._session.lookup(self._pool_keys).tolist()))
        may_ask = self._session.pool_info.sharing and not self._asked_peers
        if not may_ask or self.present.issuperset(self._needed(start, self._furthest())):
            return True
        self._asked_peers = True
        self._locating = self._session.locate(self._pool_keys)
        self._deadline = self._clock() + deadlines.LOCATE
        return False

    def _start_fetch(self, listed: set[BlockKey], match: Match) -> bool:
        """Fetch what the longest hit among the `listed` keys needs. Return False if the local pool has all of that."""
        if listed <= self.present:
            return False
        local, self.present = self.present, listed
        needed = self._needed(self._start, self._start + match())
        self.present = local
        if local.issuperset(needed):
            return False
        self._fetching = self._session.fetch(self._maker.derive_each(head_first(needed, self._request)))
        self._deadline = self._clock() + deadlines.WHOLE_FETCH
        return True

    def _cancel(self) -> None:
        if pending := self._locating or self._fetching:
            pending.cancel()
        self._locating = self._fetching = None

    def _all_keys_from(self, start: int) -> list[BlockKey]:
        request, cache = self._request, self._request.cache
        request.update_keys()
        if cache.has_partial_tails:
            hashes = request.block_hashes[start // cache.hash_tokens :]
            return [block_key(each, group.number) for group in cache.groups for each in hashes]
        return [key for group in cache.groups for key in request.keys(group.number, start // group.block_tokens)]

    def _furthest(self) -> int:
        """Return where the longest possible hit of whole blocks would end."""
        request, cache = self._request, self._request.cache
        end = request.num_tokens
        if not all(group.is_full_attention for group in cache.groups):
            end -= 1  # the last token is always computed, which takes the window or the state from before it
        end = min(end, len(request.block_hashes) * cache.hash_tokens)
        return end - end % max(group.block_tokens for group in cache.groups)

    def _needed(self, start: int, end: int) -> list[BlockKey]:
        """Return the keys that a load of these tokens reads: of a window its last blocks, and one recurrent state."""
        if end <= start:
            return []
        request, needed = self._request, []
        for group in request.cache.groups:
            first, last = start // group.block_tokens, (end - 1) // group.block_tokens
            keys = request.keys(group.number, first, last + 1)
            if end == request.partial_tail_end:
                keys[last - first :] = [request.partial_tail_key(group.number, end)]
            needed += keys[-group.blocks_to_load(end) :] if group.blocks_to_load else keys
        return needed
