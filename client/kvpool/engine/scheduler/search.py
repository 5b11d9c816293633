"""Find the longest prefix of one request that the pool can supply, and have the missing part of it fetched.

The scheduler asks at every step until it has an answer. Only the local lookup happens within such a call.
"""

import time
from collections.abc import Callable, Sequence
from itertools import compress

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import RequestOffloadState
from vllm.v1.kv_offload.base import OffloadKey, make_offload_key

from kvpool.protocol import deadlines
from kvpool.protocol.keys import KeyMaker, Keys, Mask
from kvpool.session.mapping import Grant
from kvpool.session.session import Pending, Session

# vLLM's own matching: how many tokens every cache group can supply, from the keys in `Search.present`.
Match = Callable[[], int]


class Search:
    def __init__(self, session: Session, maker: KeyMaker, status: RequestOffloadState) -> None:
        self.present: set[OffloadKey] = set()
        self._session, self._maker, self._status = session, maker, status
        self._began, self._start = time.monotonic(), -1
        self._candidates: list[OffloadKey] = []
        self._keys: Keys = maker.derive_each([])
        self._asked_peers = False
        self._locating: Pending[Mask] | None = None
        self._fetching: Pending[Grant | None] | None = None
        self._deadline = 0.0
        self._held: Grant | None = None  # fetched blocks are the first to be reclaimed, so they are held until loaded

    def advance(self, start: int, match: Match) -> bool:
        """Return whether `present` is now the answer, for a request that has its first `start` tokens."""
        if (pending := self._locating or self._fetching) and not pending.done():
            if time.monotonic() < self._deadline:
                return False
            self._cancel()
        if self._locating:
            listed, self._locating = self._locating.result(), None
            if self._fetch(set(compress(self._candidates, listed.tolist())), match):
                return False
        if self._fetching:
            self._held, self._fetching = self._fetching.result(), None
        return self._look_here(start)

    def age(self) -> float:
        return time.monotonic() - self._began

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
            self._keys = self._maker.derive_each(self._candidates)
        if not self._candidates:
            return True
        self.present = set(compress(self._candidates, self._session.lookup(self._keys).tolist()))
        may_ask = self._session.pool_info.sharing and not self._asked_peers
        if not may_ask or self.present.issuperset(self._needed(start, self._furthest())):
            return True
        self._asked_peers = True
        self._locating, self._deadline = self._session.locate(self._keys), time.monotonic() + deadlines.LOCATE
        return False

    def _fetch(self, listed: set[OffloadKey], match: Match) -> bool:
        if listed <= self.present:
            return False
        local, self.present = self.present, listed
        needed = self._needed(self._start, self._start + match())
        self.present = local
        if local.issuperset(needed):
            return False
        self._fetching = self._session.fetch(self._maker.derive_each(head_first(needed, self._status)))
        self._deadline = time.monotonic() + deadlines.WHOLE_FETCH
        return True

    def _cancel(self) -> None:
        if pending := self._locating or self._fetching:
            pending.cancel()
        self._locating = self._fetching = None

    def _all_keys_from(self, start: int) -> list[OffloadKey]:
        config, status = self._status.config, self._status
        status.update_offload_keys()
        if config.supports_partial_tail:  # a hit may then end at any hash, inside a block
            hashes = status.req.block_hashes[start // config.tokens_per_hash :]
            return [make_offload_key(each, group.group_idx) for group in config.kv_group_configs for each in hashes]
        groups = zip(config.kv_group_configs, status.group_states, strict=True)
        return [key for group, state in groups for key in state.offload_keys[start // group.tokens_per_chunk :]]

    def _furthest(self) -> int:
        """Return where the longest possible hit of whole blocks would end."""
        config, request = self._status.config, self._status.req
        windowed = any(group.sliding_window_size_in_chunks for group in config.kv_group_configs)
        end = min(request.num_tokens - windowed, len(request.block_hashes) * config.tokens_per_hash)
        return int(end - end % max(group.tokens_per_chunk for group in config.kv_group_configs))

    def _needed(self, start: int, end: int) -> list[OffloadKey]:
        """Return the keys that a load of these tokens reads: of a window its last blocks, and one recurrent state."""
        status, needed = self._status, []
        for group, state in (
            zip(status.config.kv_group_configs, status.group_states, strict=True) if end > start else ()
        ):
            size = group.tokens_per_chunk
            keys = state.offload_keys[start // size : -(-end // size)]
            if end == status.partial_tail_boundary:
                keys[(end - 1) // size - start // size :] = [status.register_boundary_key(group.group_idx, end)]
            window = group.load_window_size_in_chunks(end)
            needed += keys[-window:] if window else keys
        return needed


def head_first(keys: Sequence[OffloadKey], status: RequestOffloadState) -> list[OffloadKey]:
    """vLLM orders keys by cache group. The pool wants the head of the prefix first, since it reclaims from the tail."""
    if len(status.group_states) == 1:
        return list(keys)
    return sorted(keys, key=status.req_context.get_offload_key_position)
