"""Make vLLM's scheduler treat a request that loads from the pool like one that runs.

To vLLM such a request is still waiting, yet it holds device blocks, cannot be preempted, and lingers when it is
aborted. Left at that, hits would overtake urgent requests, make resets fail, and keep their ids from being used again.
vLLM shows a connector neither its scheduler nor these events, so this module wraps some of the scheduler's methods,
and the block pool's allocation. Then a request that loads:

- takes one of --max-num-seqs. So does one that asks peers, for `deadlines.QUEUE_PLACE`; after that, others may pass it.
  While the batch has room, a miss does not wait for a hit's copy;
- is preempted by `reset_running_requests`, and by a pause or sleep that clears the cache, and is then recomputed;
- returns to the head of the queue if its load fails, behind those that have loaded;
- frees its blocks and its id at once if it is aborted, as if it had computed nothing.

Saves depend on these hooks too. They must know every block that is handed out, which only the block pool sees, and
when the cache is cleared, since its memory may then be given away.

Invariant: the blocks of a load that is given up are free at once, and its copy is flushed before the next step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvpool.engine.rank_news import RankNews
from kvpool.protocol import deadlines
from kvpool.vllm.adapter.rank_metadata import news_in
from kvpool.vllm.adapter.wrapping import Wrapper


class _RunningLoad(NamedTuple):
    request: Request
    jobs: set[int]


class SchedulerHooks:
    """Each of the wrapped methods comes here under its own name, with the scheduler and vLLM's method."""

    wrapped: tuple[str, ...] = (
        "add_request",
        "finish_requests",
        "reset_prefix_cache",
        "update_from_output",
        "_next_waiting_queue",
        "_preempt_request",
    )

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        on_cleared: Callable[[], None],
        on_step_end: Callable[[SchedulerOutput, RankNews], None],
    ) -> None:
        self.scheduler: Scheduler | None = None  # known from the first request on, if it is of vLLM's class
        self._on_cleared, self._on_step_end = on_cleared, on_step_end
        self._loads: dict[str, _RunningLoad] = {}  # from the load's start until its request runs
        self._abandoned: set[str] = set()  # aborted requests whose loads the ranks have yet to report
        self._places_kept = 0
        self._handed_out: set[int] = set()
        self._flush: set[int] = set()
        _wrapper.route(self.wrapped, cache, self)
        cache.block_pool.get_new_blocks = self._noting(cache.block_pool.get_new_blocks)

    def must_wait(self, request: Request) -> bool:
        """Call this as vLLM looks a request up. One that must wait goes to the head of the ordinary queue."""
        scheduler, name = self.scheduler, request.request_id
        if scheduler and scheduler.kv_holding_waiting and scheduler.kv_holding_waiting.peek_request() is request:
            # Its load has failed, and it holds no block any more. Left at the head of those that do, it could wait
            # for their blocks for ever, since they run only after it.
            self._loads.pop(name, None)
            self.cancel_reservation(scheduler, request)
        elif name not in self._abandoned:  # the ranks report a load by its request's id alone
            return False
        self._places_kept += 1
        return True

    def keep_place(self, search_age: float) -> None:
        if search_age < deadlines.QUEUE_PLACE:
            self._places_kept += 1

    def has_loaded(self, request: Request) -> bool:
        """If vLLM looks such a request up again, its load has failed or was given up."""
        return request.request_id in self._loads

    def admit(self, request: Request, load_jobs: set[int]) -> None:
        if load_jobs:
            self._loads[request.request_id] = _RunningLoad(request, set(load_jobs))
        else:
            self._loads.pop(request.request_id, None)

    def end_step(self, step: SchedulerOutput) -> tuple[set[int], set[int]]:
        """Return the blocks whose bytes this step may replace, and the loads that must end before it."""
        written = self._handed_out.union(step.new_block_ids_to_zero or ())
        flush, self._flush, self._handed_out, self._places_kept = self._flush, set(), set(), 0
        return written, flush

    def hide_abandoned_loads(self, output: KVConnectorOutput) -> None:
        if reported := self._abandoned.intersection(output.finished_recving or ()):
            self._abandoned -= reported
            output.finished_recving = output.finished_recving - reported

    def places_taken(self, scheduler: Scheduler) -> int:
        """Count the requests that have a place in the batch and do not run yet."""
        return self._places_kept + sum(scheduler._holds_kv_blocks(load.request) for load in self._loads.values())

    def cancel_reservation(self, scheduler: Scheduler, request: Request) -> None:
        """vLLM sets aside the blocks that a request will need once it has loaded."""
        scheduler._unreserve_parked(request)

    def forget_aborted_load(self, scheduler: Scheduler, request_id: str) -> None:
        scheduler._aborted_kv_loads.remove(request_id)

    def recount_queued_tokens(self, scheduler: Scheduler, request: Request) -> None:
        scheduler._refresh_queued_workload(request)

    def add_request(self, scheduler: Scheduler, add: Callable[..., None], *args: Any, **named: Any) -> None:
        self.scheduler = scheduler
        add(*args, **named)

    def update_from_output(
        self, scheduler: Scheduler, update: Callable[..., Any], scheduler_output: Any, model_runner_output: Any
    ) -> Any:
        """vLLM finishes the step's requests before it tells a connector anything, and they name their origin then."""
        self._on_step_end(scheduler_output, news_in(model_runner_output.kv_connector_output))
        return update(scheduler_output, model_runner_output)

    def finish_requests(self, scheduler: Scheduler, finish: Callable[..., Any], *args: Any, **named: Any) -> Any:
        unreported = {
            name for name, load in self._loads.items() if load.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        } - scheduler.finished_recving_kv_req_ids
        finished = finish(*args, **named)
        for request in finished:
            name = request.request_id
            if (load := self._loads.pop(name, None)) and name in unreported:
                self._abandoned.add(name)
                self._give_up(load)
                self.forget_aborted_load(scheduler, name)
                scheduler._free_blocks(request)
        return finished

    def reset_prefix_cache(
        self,
        scheduler: Scheduler,
        reset: Callable[[bool, bool], bool],
        reset_running_requests: bool = False,
        reset_connector: bool = False,
    ) -> bool:
        deferring = scheduler.defer_block_free
        if reset_running_requests:
            self._preempt_loads(scheduler)
            # With a connector, vLLM frees no block while a step is in flight, and then fails to reset. Our loads follow
            # such steps on the device anyway. A NIXL consumer has that limit without kvpool too.
            if deferring and not hasattr(scheduler.connector, "sub_connectors"):
                scheduler.defer_block_free = False
                while scheduler.deferred_frees:
                    scheduler.kv_cache_manager.block_pool.free_blocks(reversed(scheduler.deferred_frees.popleft()[1]))
        try:
            cleared = reset(reset_running_requests, reset_connector)
        finally:
            scheduler.defer_block_free = deferring
        if cleared:
            self._on_cleared()
        return cleared

    def _next_waiting_queue(self, scheduler: Scheduler, next_queue: Callable[..., Any], *args: Any) -> Any:
        """Admit no more if the batch would be full with the requests that search or load. An empty queue says so."""
        running = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        is_full = running + self.places_taken(scheduler) >= scheduler.max_num_active_reqs
        return () if is_full else next_queue(*args)

    def _preempt_request(
        self, scheduler: Scheduler, preempt: Callable[..., None], request: Request, *args: Any, **named: Any
    ) -> None:
        """By priority, vLLM may preempt a request that it has just scheduled, and keep blocks cached that it now never
        computes. A later hit on them would be saved, and so reach every pod."""
        evict_after(scheduler.kv_cache_manager, request.request_id, request.num_computed_tokens)
        preempt(request, *args, **named)

    def _preempt_loads(self, scheduler: Scheduler) -> None:
        """Leave each request as vLLM does after a failed load."""
        for name, load in self._loads.items():
            self._give_up(load)
            scheduler.kv_cache_manager.free(load.request)
            self.recount_queued_tokens(scheduler, load.request)
            if load.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                scheduler.failed_recving_kv_req_ids.add(name)

    def _give_up(self, load: _RunningLoad) -> None:
        load.request.num_computed_tokens = 0  # or vLLM would cache its last state as it frees the blocks
        self._flush |= load.jobs

    def _noting(self, get_new_blocks: Callable[[int], list[Any]]) -> Callable[[int], list[Any]]:
        """A step's output leaves some out: blocks may go to a request that is preempted in the same step."""

        def get_and_note(num_blocks: int) -> list[Any]:
            blocks = get_new_blocks(num_blocks)
            self._handed_out.update(block.block_id for block in blocks)
            return blocks

        return get_and_note


def evict_after(cache: KVCacheManager, request_id: str, tokens: int) -> None:
    """Take a request's blocks out of vLLM's prefix cache, except those within its first `tokens`."""
    coordinator = cache.coordinator
    for manager, table in zip(coordinator.single_type_managers, coordinator.get_blocks(request_id), strict=True):
        later = table[tokens // manager.block_size :]
        cache.evict_blocks({block.block_id for block in later if block.block_hash is not None})


_wrapper: Wrapper[SchedulerHooks] = Wrapper(Scheduler, lambda scheduler: scheduler)
hooks_of = _wrapper.hooks_of
