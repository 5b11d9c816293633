"""Find what to save where vLLM has no store handlers, and cannot be told that a manager only reads.

Its scheduler has two methods that make store jobs, and both are switched off. The one for attention's blocks is run
from here, and accepts no key, so it makes no job. The one for recurrent states would make jobs, and ends the engine on
some states that vLLM itself offers, so the states are taken from the step's output.

vLLM has a fault of its own here too. A prefill that takes its checkpoint inside the kernel runs past blocks, and leaves
an earlier state or none in them. vLLM still caches and offers those as boundaries. They are neither saved nor cached.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from kvpool.engine.scheduler.checkpoints import RecurrentState
from kvpool.engine.scheduler.manager import TrackedRequest
from kvpool.engine.scheduler.saves import Save
from kvpool.engine.scheduler.view import NULL_BLOCK
from kvpool.vllm.adapter.save_collector import ANSWERED, SaveCollector


class Collector(SaveCollector):
    def __init__(self, scheduler: Any, *more: Any) -> None:
        super().__init__(scheduler, *more)
        self._offer_blocks = scheduler._build_store_jobs
        scheduler._build_store_jobs = scheduler._build_partial_tail_store_jobs = lambda step: {}
        scheduler.manager.prepare_store = self.prepare_store
        self._recurrent = [group.group_idx for group in scheduler.config.kv_group_configs if group.requires_cow_source]
        self._passed: set[int] = set()  # the blocks that this step's prefills run past

    def of_step(self, step: SchedulerOutput) -> list[Save]:
        self._passed = {block for name in step.num_scheduled_tokens for block in self._blocks_passed(name)}
        self._cache.evict_blocks(self._passed)
        saves = super().of_step(step)
        self._passed = set()
        return saves

    def of_decoding(self, request_id: str) -> list[Save]:
        """Return the checkpoints that a request has newly committed, unless it was cut off."""
        request = self._scheduler._req_status[request_id].req
        if request.is_finished() and request.status not in ANSWERED:
            return []
        states = self._checkpoints.new_states_of(request_id, self._cache.get_block_ids)
        return self._ask({}, set(), {request_id: states}) if states else []

    def run_handlers(self, step: SimpleNamespace) -> None:
        for name, states in step.kv_connector_block_state.boundary_state_offloads.items():
            self._offer_states(self._manager.requests[name], states)
        self._offer_blocks(step)

    def _offer_states(self, request: TrackedRequest, states: Sequence[RecurrentState]) -> None:
        """A state at a block's end is saved alone. One inside a block needs that part of every group's block."""
        view, tails = request.view, dict[int, dict[int, int]]()
        for group, block, end in states:
            if group not in self._recurrent or block in self._passed:
                continue
            if end % self._block_tokens[group] == 0:
                self._offer_at(request, end, {group: block})
            elif view.cache.has_partial_tails and end <= view.num_prompt_tokens:
                tails.setdefault(end, {})[group] = block
        for end, blocks in tails.items():
            if len(blocks) == len(self._recurrent):
                tables = self._cache.get_block_ids(view.request_id)
                attention = [group for group in self._block_tokens if group not in blocks]
                blocks |= {group: tables[group][end // self._block_tokens[group]] for group in attention}
                self._offer_at(request, end, blocks)

    def _offer_at(self, request: TrackedRequest, end: int, blocks: dict[int, int]) -> None:
        """`blocks` has a device block for some groups."""
        by_key = {request.view.partial_tail_key(group, end): block for group, block in blocks.items()}
        if keys := self._manager.keys_to_save(request, list(by_key)):
            self._add_states(request, keys, [by_key[key] for key in keys])

    def _blocks_passed(self, request_id: str) -> list[int]:
        """Return the blocks from the one where this step starts up to the one with its checkpoint, if it takes one."""
        passed = []
        for group in self._recurrent:
            manager = self._cache.coordinator.single_type_managers[group]
            if checkpoint := manager._checkpoints.get(request_id):
                start = self._scheduler._req_status[request_id].req.num_computed_tokens
                passed += manager.req_to_blocks[request_id][start // manager.block_size : checkpoint[1]]
        return [block.block_id for block in passed if block.block_id != NULL_BLOCK]
