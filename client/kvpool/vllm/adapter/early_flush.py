"""End the copies that a step must wait for before the step touches the device.

vLLM 0.35 flushes them just before the forward pass. By then its runners, the GPU's too, have zeroed the blocks that
changed hands and copied states into them. Loads, NIXL's and the pool's, start later in the step, so this wait
covers them too.
"""

import functools
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorMetadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase


@functools.cache
def install(connector_class: type[KVConnectorBase_V1]) -> None:
    """Every executor runs a step through this wrapper, whatever the worker and its runner."""
    execute_model = WorkerWrapperBase.execute_model

    def flush(connector: Any, metadata: Any) -> None:
        if isinstance(metadata, MultiKVConnectorMetadata):
            for child, own in zip(connector.sub_connectors, metadata.metadata, strict=True):
                flush(child, own)
        elif metadata is not None and isinstance(connector, connector_class):
            connector.handle_preemptions(metadata)  # vLLM's own call then finds nothing left to do

    @functools.wraps(execute_model)
    def flush_and_execute(wrapper: WorkerWrapperBase, scheduler_output: SchedulerOutput) -> Any:
        if has_kv_transfer_group():
            flush(get_kv_transfer_group(), scheduler_output.kv_connector_metadata)
        return execute_model(wrapper, scheduler_output)

    WorkerWrapperBase.execute_model = flush_and_execute
