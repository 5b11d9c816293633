"""Decode checkpoints: save a hybrid model's recurrent state at the block boundaries that decoding crosses.

vLLM offers a connector the states of the prompt only. This finds the committed decode states, which are saved like
those. The sidecar keeps a request's latest ones and withdraws the others.

Invariant: a block is offered only if decoding crossed its end with accepted tokens. vLLM then leaves exactly that
state in it, and holds it until the next boundary. A prefill may leave a state from the middle of a block.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvpool.engine.scheduler.view import NULL_BLOCK, BlockKey, BlockTables, CacheView, RequestView, group_of
from kvpool.protocol.messages import Checkpoint


class RecurrentState(NamedTuple):
    group: int
    block: int  # on the device
    position: int  # how many tokens it covers


def obstacle(cache: CacheView) -> str | None:
    """Return why checkpoints cannot work on this engine, with the cure."""
    recurrent = next((group for group in cache.groups if group.is_recurrent), None)
    turn_off = "Set spec.decodeCheckpoints (KVPOOL_DECODE_CHECKPOINTS, or the connector's decode_checkpoints) to 0."
    if recurrent is None:
        return f"The model has no Mamba layers, so it has no state to keep. {turn_off}"
    if any(group.is_sliding_window for group in cache.groups):
        return f"The model also has sliding windows, which vLLM does not save beside a checkpoint. {turn_off}"
    if cache.retention_interval is None:  # vLLM then also frees an answer's last state before a connector sees it
        return "With no retention interval, vLLM asks to keep every state. Set --prefix-cache-retention-interval to 0."
    if recurrent.draft_tokens >= recurrent.block_tokens:
        return (
            "One step could cross two block boundaries, and only the last has a state. "
            f"Set num_speculative_tokens in --speculative-config below {recurrent.block_tokens}."
        )
    return None


def _stride(cache: CacheView) -> int:
    """A state is of use only where a block of every group ends."""
    return math.lcm(*(group.block_tokens for group in cache.groups))


@dataclass
class _Decoding:
    request: RequestView
    covered: int  # the boundaries up to here were prefilled, or have been offered


class DecodeCheckpoints:
    def __init__(self, cache: CacheView, *, keep: int) -> None:
        """`keep` is how many checkpoints a request keeps. It must be 0 if there is an `obstacle`."""
        self._cache, self._keep, self._stride = cache, keep, _stride(cache)
        self._groups = [group for group in cache.groups if group.is_recurrent]
        self._decoding: dict[str, _Decoding] = {}

    def admit(self, request: RequestView) -> None:
        """Also after a preemption, when the answer so far is prefilled again."""
        if self._keep:
            self._decoding[request.request_id] = _Decoding(request, request.num_tokens)

    def new_states(self, tables_of: Callable[[str], BlockTables]) -> dict[str, list[RecurrentState]]:
        """Return the states committed since the last step. Under overlap, a request that sits one out moves on too."""
        return {name: states for name in self._decoding if (states := self.new_states_of(name, tables_of))}

    def new_states_of(self, request_id: str, tables_of: Callable[[str], BlockTables]) -> list[RecurrentState]:
        """Like `new_states`, for one request."""
        decoding = self._decoding.get(request_id)
        end = decoding and self._advance(decoding)
        return self._states_at(end, tables_of(request_id)) if end else []

    def last_states(self, request_id: str, tables: BlockTables, *, answered: bool) -> list[RecurrentState]:
        """Return the states at a boundary that a finished request's last step completed, unless it was cut off."""
        decoding = self._decoding.pop(request_id, None)
        if decoding is None or not answered:
            return []
        end = self._advance(decoding)
        return self._states_at(end, tables) if end else []

    def checkpoint_for(self, key: BlockKey, request: RequestView, claimant: str) -> Checkpoint | None:
        """Say whether a state that is to be saved is a decode checkpoint. Prompt states and periodic ones are not."""
        position, interval = request.position(key), self._cache.retention_interval
        if not self._keep or position <= request.num_prompt_tokens or (interval and position % interval == 0):
            return None
        return Checkpoint(claimant, group_of(key), position, self._keep)

    def _advance(self, decoding: _Decoding) -> int | None:
        """Return the last boundary of the committed prefix, once. A draft model's hashes lag behind the tokens."""
        request = decoding.request
        committed = min(request.num_settled_tokens, request.num_tokens - 1)
        end = min(committed, len(request.block_hashes) * self._cache.hash_tokens)
        end -= end % self._stride
        if end <= decoding.covered:
            return None
        decoding.covered = end
        return end

    def _states_at(self, end: int, tables: BlockTables) -> list[RecurrentState]:
        blocks = {group.number: tables[group.number][end // group.block_tokens - 1] for group in self._groups}
        return [RecurrentState(group, block, end) for group, block in blocks.items() if block != NULL_BLOCK]
