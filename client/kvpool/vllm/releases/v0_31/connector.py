"""Up to 0.33 vLLM knows no failed job (see `worker`), and its scheduler orders loads in another way (see `hooks`).

The three releases differ in little that kvpool uses. Where only some of them have a fault, its cure does no harm in the
others, so nothing here asks which one runs.
"""

import copy
import dataclasses
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvpool.engine.scheduler.view import CacheGroup, CacheView
from kvpool.vllm.adapter.rank_metadata import RankMetadata
from kvpool.vllm.releases.v0_31.config import Reader
from kvpool.vllm.releases.v0_31.hooks import Hooks
from kvpool.vllm.releases.v0_31.worker import JobReports, Worker
from kvpool.vllm.releases.v0_34 import connector as newer


class RequestView(newer.RequestView):
    load_failed = False  # set by the connector


class Connector(newer.Connector):
    config_reader = Reader()
    view_class = RequestView
    hooks_class = Hooks
    worker_class = Worker

    # In each rank

    def start_load_kv(self, *args: Any, **named: Any) -> None:
        """Also queue the saves for the next step. With drafts, the V1 runner does that on the last stage alone."""
        super().start_load_kv(*args, **named)
        super().wait_for_save()

    def wait_for_save(self) -> None:
        """`start_load_kv` has done this."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loads = dict(self.connector_worker._load_jobs)
        results = super().get_transfer_results(finished_req_ids)
        results.failed_recving = {loads[job] for job in self._failed_jobs() if job in loads}
        return results

    def build_connector_worker_meta(self) -> RankMetadata | None:
        meta, failed = super().build_connector_worker_meta(), self._failed_jobs()
        if meta:
            meta.jobs = JobReports(meta.jobs.completed_jobs, meta.jobs.transfer_stats, set(failed))
            failed.clear()
        return meta

    def _failed_jobs(self) -> set[int]:
        worker = self.connector_worker.worker
        return worker.failed_jobs if isinstance(worker, Worker) else set()

    # In the scheduler

    def describe_cache(self) -> CacheView:
        view = super().describe_cache()
        groups = tuple(_with_state_before_tail(group) if group.is_recurrent else group for group in view.groups)
        return dataclasses.replace(view, groups=groups)

    def hash_lookahead_tokens(self) -> int:
        return 0  # also in 0.33, as soon as there is a connector

    def may_load(self, request: Request, status: Any) -> bool:
        tracked = self._manager.requests.get(request.request_id)
        if tracked and self._hooks.has_loaded(request):
            self._note_failed_load(tracked.view)
        return not (request.skip_reading_prefix_cache or (tracked and tracked.view.load_failed))

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        # vLLM would flush their saves, and ends the engine if it finds the load of one that a reset has just preempted.
        step = copy.copy(scheduler_output)
        step.preempted_req_ids = set()
        return super().build_connector_meta(step)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if meta := connector_output.kv_connector_worker_meta:
            for job in meta.jobs.failed_jobs & self._loads.keys():
                self._note_failed_load(self._loads[job].request.view)
        super().update_connector_output(connector_output)

    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> Any:
        if tracked := self._manager.requests.get(request.request_id):
            tracked.save_nothing_after(request.num_computed_tokens)  # after an error, vLLM offers the whole prompt
        return super().request_finished_all_groups(request, block_ids)

    def reset_cache(self) -> bool | None:
        """vLLM would end the engine if the jobs of the last reset still waited for a step to flush them."""
        scheduler = self.scheduler
        earlier, scheduler._current_batch_jobs_to_flush = scheduler._current_batch_jobs_to_flush, set()
        done = super().reset_cache()
        scheduler._current_batch_jobs_to_flush |= earlier
        return done

    def _note_failed_load(self, view: object) -> None:
        assert isinstance(view, RequestView)
        view.load_failed = True


def _with_state_before_tail(group: CacheGroup) -> CacheGroup:
    """vLLM finds a hit that ends inside a block only after one at that block's start, so a fetch needs both states."""
    return dataclasses.replace(group, blocks_to_load=lambda end: 2 if end % group.block_tokens else 1)
