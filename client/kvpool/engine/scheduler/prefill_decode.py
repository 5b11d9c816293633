"""A request's part in a prefill/decode split: which side saves its prompt, and which blocks the pull makes spares.

A router sends such a request to a prefill engine and then to a decode engine, which pulls the prompt's blocks by NIXL.
Both engines then hold them. The request's `kv_transfer_params` tell an engine which side it is.

- Under the `keeper` policy only one side saves the prompt, by `side_rule`. Otherwise both do. An engine
  for which peers are too slow saves it in any case, or it would compute it again for each turn.
- Once decode has pulled, the blocks that prefill newly saved are spare copies, and are demoted.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvpool.engine.scheduler.view import BlockKey, RequestView, group_of
from kvpool.engine.side_rule import saves_prompt
from kvpool.protocol.keys import NO_KEYS, Keys


class PrefillDecodeSide:
    """A request that is not split is on neither side."""

    def __init__(self, transfer_params: Mapping[str, Any] | None) -> None:
        """Make this when the request arrives, and pass no parameters if the engine has no NIXL to act on them."""
        params = self._params = transfer_params or {}
        self.is_prefill = bool(params.get("do_remote_decode"))
        self.is_decode = bool(params.get("do_remote_prefill")) and not self.is_prefill
        self.pulled = False
        self._prefilled_tokens = params.get("remote_num_tokens") if self.is_decode else None
        self._saves_prompt: bool | None = None  # decided once, so that a prompt is never saved in part
        self._has_spares = self.is_prefill
        self._newly_saved: list[Keys] = []

    @property
    def will_pull(self) -> bool:
        """NIXL clears the parameter as it starts. After a failed pull or a preemption, the pool may help."""
        return self.is_decode and bool(self._params.get("do_remote_prefill"))

    def keep_prompt(self) -> None:
        """The other side's copy is of no use to this engine."""
        self._saves_prompt, self._has_spares = True, False

    def own_part(
        self, keys: Sequence[BlockKey], request: RequestView, decode_share: float | None
    ) -> Sequence[BlockKey]:
        """Leave out the prompt's blocks if the other side saves them.

        That holds for full attention only. Decode pulls just the last window or state, so prefill saves its own.
        """
        if self._saves_prompt is None:
            is_split = self.is_prefill or self.is_decode
            self._saves_prompt = not is_split or saves_prompt(
                decode_side=self.is_decode, draw=self._draw(request), decode_share=decode_share
            )
        if self._saves_prompt:
            return keys
        full_attention = {group.number for group in request.cache.groups if group.is_full_attention}
        position, prompt = request.position, self._shared_prompt(request)
        return [key for key in keys if group_of(key) not in full_attention or position(key) > prompt]

    def note_saved(self, keys: Keys) -> None:
        if self._has_spares:
            self._newly_saved.append(keys)

    def take_demoted(self) -> Keys:
        """Return each newly saved block once, after decode has pulled. A save may end before or after the pull."""
        if not self.pulled or not self._newly_saved:
            return NO_KEYS
        keys, self._newly_saved = np.concatenate(self._newly_saved), []
        return keys

    def _shared_prompt(self, request: RequestView) -> int:
        """Return the prompt's length as prefill saw it: NIXL may cut its last tokens off."""
        if isinstance(self._prefilled_tokens, int):
            return min(self._prefilled_tokens, request.num_prompt_tokens)
        return request.num_prompt_tokens

    def _draw(self, request: RequestView) -> int:
        """Return 64 bits of the last block hash that both sides have."""
        cache = request.cache
        hashed = (self._shared_prompt(request) - cache.hash_lookahead_tokens) // cache.hash_tokens
        hashed = min(hashed, len(request.block_hashes))
        return int.from_bytes(request.block_hashes[hashed - 1][:8], "little") if hashed > 0 else 0
