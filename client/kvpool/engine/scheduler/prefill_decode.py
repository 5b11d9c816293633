"""A request's part in a prefill/decode split: which side saves its prompt, and which blocks the pull makes spares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import RequestOffloadState
from vllm.v1.kv_offload.base import OffloadKey, get_offload_group_idx

from kvpool.engine.side_rule import saves_prompt
from kvpool.protocol.keys import NO_KEYS, Keys


class PrefillDecodeSide:
    def __init__(self, transfer_params: Mapping[str, Any] | None) -> None:
        """Make this when the request arrives, and pass no parameters if the engine has no NIXL to act on them."""
        params = self._params = transfer_params or {}
        self.prefill_side = bool(params.get("do_remote_decode"))
        self.decode_side = bool(params.get("do_remote_prefill")) and not self.prefill_side
        self.pulled = False
        self._prefilled = params.get("remote_num_tokens") if self.decode_side else None
        self._saves_prompt: bool | None = None  # decided once, so that a prompt is never saved in part
        self._newly_saved: list[Keys] = []

    @property
    def will_pull(self) -> bool:
        """NIXL clears the parameter as it starts. After a failed pull or a preemption, the pool may help."""
        return self.decode_side and bool(self._params.get("do_remote_prefill"))

    def own_part(
        self, keys: Sequence[OffloadKey], status: RequestOffloadState, decode_share: float | None
    ) -> Sequence[OffloadKey]:
        """Leave out the prompt's blocks if the other side saves them.

        That holds for full attention only. Decode pulls just the last window or state, so prefill saves its own.
        """
        if self._saves_prompt is None:
            split = self.prefill_side or self.decode_side
            self._saves_prompt = not split or saves_prompt(
                decode_side=self.decode_side, draw=self._draw(status), decode_share=decode_share
            )
        if self._saves_prompt:
            return keys
        whole = {g.group_idx for g in status.config.kv_group_configs if g.sliding_window_size_in_chunks is None}
        position, prompt = status.req_context.get_offload_key_position, self._shared_prompt(status)
        return [key for key in keys if get_offload_group_idx(key) not in whole or position(key) > prompt]

    def note_saved(self, keys: Keys) -> None:
        if self.prefill_side:
            self._newly_saved.append(keys)

    def take_demoted(self) -> Keys:
        """Return each newly saved block once, after decode has pulled. A save may end before or after the pull."""
        if not self.pulled or not self._newly_saved:
            return NO_KEYS
        keys, self._newly_saved = np.concatenate(self._newly_saved), []
        return keys

    def _shared_prompt(self, status: RequestOffloadState) -> int:
        """Return the prompt's length as prefill saw it: NIXL may cut its last tokens off."""
        whole: int = status.req.num_prompt_tokens
        return min(self._prefilled, whole) if isinstance(self._prefilled, int) else whole

    def _draw(self, status: RequestOffloadState) -> int:
        config = status.config
        hashed = (self._shared_prompt(status) - config.num_hash_lookahead_tokens) // config.tokens_per_hash
        hashed = min(hashed, len(status.req.block_hashes))
        return int.from_bytes(status.req.block_hashes[hashed - 1][:8], "little") if hashed > 0 else 0
