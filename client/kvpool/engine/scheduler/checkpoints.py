"""Decode checkpoints: save a hybrid model's recurrent state at the block boundaries that decoding crosses.

vLLM offers a connector the states of the prompt only. This finds the committed decode states, which are saved like
those. The sidecar keeps a request's latest ones and withdraws the others.

Invariant: a block is offered only if decoding crossed its end with accepted tokens. vLLM then leaves exactly that
state in it, and holds it until the next boundary. A prefill may leave a state from the middle of a block.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import SchedulerOffloadConfig
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_offload.base import OffloadKey, ReqContext, get_offload_group_idx
from vllm.v1.request import Request, RequestStatus

from kvpool.protocol import notices
from kvpool.protocol.messages import Checkpoint
from kvpool.vllm.plugin import Unsupported, logger
from kvpool.vllm.settings import ConnectorSettings

State = tuple[int, int, int]  # cache group, device block, tokens covered
BlockTables = Sequence[Sequence[int]]

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_REPETITION)


def check_engine(config: VllmConfig) -> None:
    model = config.model_config
    if (model.is_hybrid or model.is_attention_free) and not config.cache_config.enable_prefix_caching:
        raise Unsupported("A model with recurrent state needs the prefix cache. Set --enable-prefix-caching.")


def _obstacle(config: SchedulerOffloadConfig) -> str | None:
    """Return why checkpoints cannot work on this engine, with the cure."""
    groups = config.kv_group_configs
    recurrent = next((group for group in groups if group.requires_cow_source), None)
    turn_off = "Set spec.decodeCheckpoints (KVPOOL_DECODE_CHECKPOINTS, or the connector's decode_checkpoints) to 0."
    if recurrent is None:
        return f"The model has no Mamba layers, so it has no state to keep. {turn_off}"
    if any(issubclass(group.manager_cls, SlidingWindowManager) for group in groups):
        return f"The model also has sliding windows, which vLLM does not save beside a checkpoint. {turn_off}"
    if config.retention_interval is None:  # vLLM then also frees an answer's last state before a connector sees it
        return (
            "With no retention interval, vLLM asks to keep every state. "
            f"Set --prefix-cache-retention-interval to 0 or a multiple of {_stride(config)}."
        )
    if recurrent.manager_config.params.num_speculative_blocks >= recurrent.tokens_per_block:
        return (
            "One step could cross two block boundaries, and only the last has a state. "
            f"Set num_speculative_tokens in --speculative-config below {recurrent.tokens_per_block}."
        )
    return None


def _stride(config: SchedulerOffloadConfig) -> int:
    """A state is of use only where a block of every group ends."""
    return math.lcm(*(group.tokens_per_block for group in config.kv_group_configs))


@dataclass
class _Decoding:
    request: Request
    covered: int  # the boundaries up to here were prefilled, or have been offered


class DecodeCheckpoints:
    def __init__(self, settings: ConnectorSettings, config: SchedulerOffloadConfig) -> None:
        self._config, self._stride = config, _stride(config)
        self._groups = [group for group in config.kv_group_configs if group.requires_cow_source]
        self._keep = settings.decode_checkpoints
        self._decoding: dict[str, _Decoding] = {}
        notices.clear_notice(settings.socket, notices.CHECKPOINTS_OFF)
        if self._keep and (reason := _obstacle(config)):
            self._refuse(settings, reason)

    def admit(self, request: Request) -> None:
        """Also after a preemption, when the answer so far is prefilled again."""
        if self._keep:
            self._decoding[request.request_id] = _Decoding(request, request.num_tokens)

    def new_states(self, tables_of: Callable[[str], BlockTables]) -> dict[str, list[State]]:
        """Return the states committed since the last step. Under overlap, a request that sits one out moves on too."""
        return {
            name: self._states_at(end, tables_of(name))
            for name, decoding in self._decoding.items()
            if (end := self._advance(decoding))
        }

    def last_states(self, request: Request, tables: BlockTables) -> list[State]:
        """Return the states at a boundary that the last step of this finished request completed."""
        decoding = self._decoding.pop(request.request_id, None)
        if decoding and request.status in _ANSWERED and (end := self._advance(decoding)):
            return self._states_at(end, tables)
        return []

    def mark(self, keys: Sequence[OffloadKey], context: ReqContext, claimant: str) -> Checkpoint | None:
        """Say whether a handed-off state is a decode checkpoint. Prompt states and periodic ones are not."""
        position, interval = context.get_offload_key_position(keys[0]), self._config.retention_interval
        if not self._keep or position <= context.num_prompt_tokens or (interval and position % interval == 0):
            return None
        return Checkpoint(claimant, get_offload_group_idx(keys[0]), position, self._keep)

    def _advance(self, decoding: _Decoding) -> int | None:
        """Return the last boundary of the committed prefix, once. A draft model's hashes lag behind the tokens."""
        request = decoding.request
        committed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        end: int = min(committed, len(request.block_hashes) * self._config.tokens_per_hash)
        end -= end % self._stride
        if end <= decoding.covered:
            return None
        decoding.covered = end
        return end

    def _states_at(self, end: int, tables: BlockTables) -> list[State]:
        blocks = {group.group_idx: tables[group.group_idx][end // group.tokens_per_block - 1] for group in self._groups}
        return [(group, block, end) for group, block in blocks.items() if block]  # block 0 is the null block

    def _refuse(self, settings: ConnectorSettings, reason: str) -> None:
        if settings.checkpoints_by_hand:
            raise Unsupported(reason)
        self._keep = 0
        logger.warning("kvpool: decode checkpoints are off. %s", reason)
        notices.leave_notice(settings.socket, notices.CHECKPOINTS_OFF, reason)
