"""Decode checkpoints: save a hybrid model's recurrent state at the block boundaries that decoding crosses.

vLLM offers a connector the states of the prompt only. This adds the committed decode states to the same list, so that
vLLM stores and fences them like its own. The sidecar keeps a request's latest ones and withdraws the others.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import SchedulerOffloadConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_offload.base import OffloadKey, ReqContext, get_offload_group_idx
from vllm.v1.request import Request, RequestStatus

from kvpool import _notices
from kvpool._wire import Checkpoint
from kvpool.vllm.plugin import Unsupported, logger
from kvpool.vllm.settings import Settings

State = tuple[int, int, int]  # cache group, device block, tokens covered
BlockTables = Sequence[Sequence[int]]

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


def check_engine(config: VllmConfig) -> None:
    model = config.model_config
    if (model.is_hybrid or model.is_attention_free) and not config.cache_config.enable_prefix_caching:
        raise Unsupported("A model with recurrent state needs the prefix cache. Set --enable-prefix-caching.")


@dataclass
class _Decoding:
    request: Request
    covered: int  # only a boundary past this was crossed by decoding, and so has exactly its state in a block


class DecodeCheckpoints:
    block_pool: BlockPool  # set by the connector once the scheduler has one

    def __init__(self, settings: Settings, config: SchedulerOffloadConfig) -> None:
        self._config = config
        self._groups = [group for group in config.kv_group_configs if group.requires_cow_source]
        self._keep = settings.decode_checkpoints
        self._decoding: dict[str, _Decoding] = {}
        self._last_states: dict[str, list[State]] = {}
        _notices.clear_notice(settings.socket, _notices.CHECKPOINTS_OFF)
        if self._keep and not self._groups:
            self._refuse(settings, "The model has no Mamba layers. Set decodeCheckpoints to 0.")

    def admit(self, request: Request) -> None:
        if self._keep:
            self._decoding[request.request_id] = _Decoding(request, request.num_tokens)

    def finish(self, request: Request, tables: BlockTables) -> None:
        """Catch the boundary that the last step completed, and hold its blocks until vLLM has fenced them."""
        decoding = self._decoding.pop(request.request_id, None)
        if decoding and request.status in _ANSWERED and (states := self._crossed(decoding, lambda: tables)):
            self._last_states[request.request_id] = states
            self.block_pool.touch([self.block_pool.blocks[block] for _, block, _ in states])

    @contextmanager
    def offered(self, step: SchedulerOutput) -> Iterator[None]:
        """Add the new states to vLLM's list for a moment. Sibling connectors share that list."""
        blocks = step.kv_connector_block_state
        if not self._keep or blocks is None:
            yield
            return
        last, self._last_states = self._last_states, {}
        new = {
            name: self._crossed(self._decoding[name], lambda name=name: blocks.get_block_ids(name))  # type: ignore[misc]
            for name in blocks.req_ids & self._decoding.keys()
        }
        theirs = blocks.boundary_state_offloads
        ours = {name: theirs.get(name, []) + states for name, states in (new | last).items() if states}
        blocks.boundary_state_offloads = theirs | ours
        try:
            yield
        finally:
            blocks.boundary_state_offloads = theirs
            held = [self.block_pool.blocks[block] for states in last.values() for _, block, _ in states]
            self.block_pool.free_blocks(held)

    def mark(self, keys: Sequence[OffloadKey], context: ReqContext) -> Checkpoint | None:
        """Say whether a handed-off state is a decode checkpoint. Prompt states and periodic ones are not."""
        position, interval = context.get_offload_key_position(keys[0]), self._config.retention_interval
        periodic = interval is None or (interval and position % interval == 0)
        if not self._keep or periodic or position <= context.num_prompt_tokens:
            return None
        return Checkpoint(context.req_id, get_offload_group_idx(keys[0]), position, self._keep)

    def count_hits(self, loaded: Collection[OffloadKey], context: ReqContext) -> int:
        """Count the recurrent states among the keys of a load that succeeded."""
        groups = {group.group_idx for group in self._groups}
        return sum(get_offload_group_idx(key) in groups for key in loaded) if self._keep else 0

    def _crossed(self, decoding: _Decoding, tables: Callable[[], BlockTables]) -> list[State]:
        request, size = decoding.request, self._groups[0].tokens_per_block
        committed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        end = committed - committed % size
        if end <= decoding.covered or end > len(request.block_hashes) * self._config.tokens_per_hash:
            return []
        decoding.covered, table = end, tables()
        states = [(group.group_idx, table[group.group_idx][end // size - 1], end) for group in self._groups]
        return [state for state in states if state[1]]  # block 0 is the null block

    def _refuse(self, settings: Settings, reason: str) -> None:
        if settings.by_hand:
            raise Unsupported(reason)
        self._keep = 0
        logger.warning("kvpool: decode checkpoints are off. %s", reason)
        _notices.leave_notice(settings.socket, _notices.CHECKPOINTS_OFF, reason)
