"""Find the longest prefix of one request that the pool can supply, and have the missing part of it fetched.

A search has up to three stages, and the scheduler asks at every step until they are over:

1. Look the request's keys up in the local pool. That reads shared memory, and is all that happens within such a call.
2. If the pool lacks a block that the longest possible hit needs, locate the keys at peers and on the disk.
3. If those have more of what a hit needs, fetch that, and look in the local pool again.

The search ends with what the local pool has as soon as computing the rest would be quicker than waiting, or a stage's
deadline passes. A request that must queue anyway loses nothing by a fetch, so it gets one in any case: `prefetch`.
One slow source must not cost what the others have, so the quick head of a fetch that is too slow is fetched alone.
"""

import functools
from collections.abc import Callable
from enum import Enum, auto
from itertools import compress
from typing import NamedTuple

from kvpool.engine.scheduler.fetch import Fetch
from kvpool.engine.scheduler.pool_handle import Clock, PoolHandle
from kvpool.engine.scheduler.prefill_speed import PrefillSpeed
from kvpool.engine.scheduler.view import BlockKey, RequestView, block_key, group_of, head_first
from kvpool.protocol import deadlines
from kvpool.protocol.keys import NO_KEYS, Keys
from kvpool.session.session import Located, Pending

# The engine's own matching: how many more tokens every cache group can supply, from the keys in `Search.present`.
Match = Callable[[], int]


class Skipped(Enum):
    """Why a search has answered without its fetch."""

    SLOW = auto()
    STALLED = auto()


class Outcome(NamedTuple):
    misses: int  # the blocks that a complete hit would have loaded beyond this one
    asked: Keys  # for the sizing curve
    found: int  # of those


class Search:
    def __init__(self, pool: PoolHandle, request: RequestView, prefill: PrefillSpeed, clock: Clock) -> None:
        self.present: set[BlockKey] = set()
        self.skipped: Skipped | None = None
        self._session, self._maker = pool.session, pool.maker
        self._request, self._prefill, self._clock = request, prefill, clock
        self._first_asked_at: float | None = None
        self._start = -1  # the token from which `_candidates` were listed
        self._candidates: list[BlockKey] = []
        self._pool_keys: Keys = NO_KEYS  # of the candidates
        self._asked_peers_at: float | None = None
        self._locating: Pending[Located] | None = None
        self._locate_deadline = 0.0
        self._seconds_of: dict[BlockKey, float] = {}  # to fetch each key that was located
        self._fetch: Fetch | None = None
        self._is_mostly_from_peers = self._is_held_up_by_peers = False  # and not by the pod's own disk
        self._head: Fetch | None = None  # of `_fetch`, if that is too slow
        self._has_sought_head = False
        self._was_worth_it = False
        self._computing: dict[tuple[Fetch, int, int], float] = {}  # in seconds, by the start and the arrived blocks

    @property
    def can_prefetch(self) -> bool:
        return self._start < 0 or bool(self._locating) or bool(self._fetch and not self._fetch.is_started)

    @property
    def found_peers_slow(self) -> bool | None:
        """None if the search does not show it: a fetch may be awaited only for being small, or be from the disk."""
        if self.skipped is Skipped.SLOW:
            return True if self._is_held_up_by_peers else None
        was_fast = self._fetch is not None and self._fetch.is_whole and self._was_worth_it
        return False if was_fast and self._is_mostly_from_peers else None

    @property
    def skipped_blocks(self) -> int:
        if self._fetch is None or not self.skipped:
            return 0
        return max(0, self._fetch.blocks_left - (self._head.blocks_held if self._head else 0))

    def advance(self, start: int, match: Match) -> bool:
        """Return whether `present` is now the answer, for a request that has its first `start` tokens."""
        self._note_asked(start)
        if not self._take_locations(start, match) or self._waits_for_fetch(start, match):
            return False
        self._look_here(start)
        return not self._ask_peers()

    def prefetch(self, start: int, match: Match) -> None:
        if self._start < 0:
            self._look_here(start)
            self._ask_peers()
        elif self._take_locations(start, match) and self._fetch:
            self._start_fetch(self._fetch, start, match)

    def age(self) -> float:
        """Since the scheduler first asked."""
        return 0.0 if self._first_asked_at is None else self._clock() - self._first_asked_at

    def probe(self) -> None:
        """An owner that is never fetched from would count as slow for ever."""
        if self._fetch:
            self._fetch.probe()

    def close(self) -> None:
        if self._locating:
            self._locating.cancel()
        self._locating = None
        self._replace_fetch(None)

    def outcome(self, hit: int) -> Outcome:
        """Of a request that is admitted with a hit of so many tokens."""
        end = self._start + hit
        found, missing = self._needed(self._start, end), self._needed(end, self._furthest())
        misses = len(missing)
        # Which window or state a longer hit would need is not known, but it needs all blocks of full attention.
        groups = self._request.cache.groups
        if 0 < len(full := {group.number for group in groups if group.is_full_attention}) < len(groups):
            found, missing = ([key for key in keys if group_of(key) in full] for keys in (found, missing))
        asked = head_first(found, self._request) + head_first(missing, self._request)
        return Outcome(misses, self._maker.derive_each(asked), len(found))

    def _note_asked(self, start: int) -> None:
        """What a prefetch has learned may be old by now, or leave out blocks that the device has lost since."""
        if self._first_asked_at is not None:
            return
        self._first_asked_at = now = self._clock()
        if self._asked_peers_at is None:
            return
        if start < self._start:
            self.close()
            self._asked_peers_at = None
        elif now - self._asked_peers_at > deadlines.LOCATE and not (self._fetch and self._fetch.is_running()):
            self._asked_peers_at = None

    def _look_here(self, start: int) -> None:
        """Looks again each time, since a request may wait long for device memory."""
        if start != self._start:
            self._start, self._candidates = start, self._all_keys_from(start)
            self._pool_keys = self._maker.derive_each(self._candidates)
        found = self._session.lookup(self._pool_keys).tolist() if self._candidates else []
        self.present = set(compress(self._candidates, found))

    def _ask_peers(self) -> bool:
        """Return False if there is no need to."""
        may_ask = self._session.pool_info.can_fetch and self._asked_peers_at is None
        if not may_ask or self.present.issuperset(self._needed(self._start, self._furthest())):
            return False
        self._asked_peers_at, self._locating = self._clock(), self._session.locate(self._pool_keys)
        self._locate_deadline = self._asked_peers_at + deadlines.LOCATE
        return True

    def _take_locations(self, start: int, match: Match) -> bool:
        """Return False while they are awaited."""
        if (locating := self._locating) is None:
            return True
        if locating.done():
            self._plan_fetch(locating.result(), start, match)
        elif self._clock() < self._locate_deadline:
            return False
        else:
            locating.cancel()
        self._locating = None
        return True

    def _plan_fetch(self, located: Located, start: int, match: Match) -> None:
        pairs = zip(self._candidates, located.seconds.tolist(), strict=True)
        self._seconds_of = dict(compress(pairs, located.found.tolist()))
        if fetch := self._fetch_among(set(self._seconds_of), start, match):
            self._replace_fetch(fetch)
            on_disk = set(compress(self._candidates, located.on_disk.tolist()))
            self._note_sources(set(self._needed(start, fetch.end)) - self.present, on_disk)

    def _note_sources(self, missing: set[BlockKey], on_disk: set[BlockKey]) -> None:
        """A disk that is not measured counts as instant, but may be what turns out to be slow."""
        disk, peers = (
            [self._seconds_of.get(key, 0.0) for key in keys] for keys in (missing & on_disk, missing - on_disk)
        )
        self._is_mostly_from_peers = len(peers) > len(disk)
        self._is_held_up_by_peers = all(disk) and sum(peers) >= sum(disk)

    def _fetch_among(self, listed: set[BlockKey], start: int, match: Match) -> Fetch | None:
        """For what the longest hit among these keys needs, unless the local pool has all of that."""
        if listed <= self.present:
            return None
        local, self.present = self.present, listed
        end = start + match()
        self.present, needed = local, self._needed(start, end)
        if local.issuperset(needed):
            return None
        seconds = sum(self._seconds_of.get(key, 0.0) for key in needed)
        keys = self._maker.derive_each(head_first(needed, self._request))
        return Fetch(self._session, keys, end=end, seconds=seconds, clock=self._clock)

    def _replace_fetch(self, fetch: Fetch | None) -> None:
        for earlier in filter(None, [self._fetch, self._head]):
            earlier.close()
        self._fetch, self._head, self._has_sought_head = fetch, None, False
        self._was_worth_it, self._computing = False, {}

    def _waits_for_fetch(self, start: int, match: Match) -> bool:
        fetch, self.skipped = self._fetch, None
        if fetch is None or _is_over(fetch, start):
            return False
        self.skipped = self._reason_to_skip(fetch, start, match)
        if self.skipped is None:
            self._start_fetch(fetch, start, match)
            return True
        return not fetch.is_started and self._waits_for_head(fetch, start, match)

    def _waits_for_head(self, whole: Fetch, start: int, match: Match) -> bool:
        """The head ends before the first block that takes longer to fetch than its share of computing them all."""
        if not self._has_sought_head:
            self._has_sought_head, missing = True, set(self._needed(start, whole.end)) - self.present
            share = self._seconds_to_compute(whole, start, match) / max(1, len(missing))
            quick = {key for key, seconds in self._seconds_of.items() if seconds <= share}
            self._head = self._fetch_among(quick, start, match)
        head = self._head
        if head is None or _is_over(head, start) or self._reason_to_skip(head, start, match):
            return False
        if not head.is_started:
            head.start()
        return True

    def _reason_to_skip(self, fetch: Fetch, start: int, match: Match) -> Skipped | None:
        computing = functools.partial(self._seconds_to_compute, fetch, start, match)
        if fetch.is_slower_than(computing):
            return Skipped.SLOW
        return Skipped.STALLED if fetch.has_stalled_beyond(computing) else None

    def _start_fetch(self, fetch: Fetch, start: int, match: Match) -> None:
        if not fetch.is_started:
            self._was_worth_it = not fetch.seconds or fetch.seconds <= self._seconds_to_compute(fetch, start, match)
            fetch.start()

    def _seconds_to_compute(self, fetch: Fetch, start: int, match: Match) -> float:
        """Of what the fetch has not brought so far."""
        if (state := (fetch, start, fetch.arrived)) not in self._computing:
            self._look_here(self._start)
            self._computing[state] = self._prefill.seconds_for(range(start + match(), fetch.end))
        return self._computing[state]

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


def _is_over(fetch: Fetch, start: int) -> bool:
    """Also if the request has got as far without it."""
    return start >= fetch.end or (not fetch.is_running() and fetch.is_started)
