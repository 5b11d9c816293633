from kvpool.vllm.adapter.names import CONNECTOR, IN_ALL_RELEASES, OFFLOADING, OFFLOADING_SCHEDULER, SCHEDULER
from kvpool.vllm.releases.v0_34.names import UNTIL_0_34
from kvpool.vllm.releases.v0_35.names import UNTIL_0_35

NAMES = (
    *IN_ALL_RELEASES,
    *UNTIL_0_35,
    *UNTIL_0_34,
    (CONNECTOR, "get_transfer_results start_load_kv wait_for_save"),
    (OFFLOADING_SCHEDULER, "_current_batch_jobs_to_flush"),
    (f"{OFFLOADING}.worker:OffloadingConnectorWorker", "_load_jobs"),
    (SCHEDULER, "_handle_failed_recving _inflight_prefills _update_request_as_session hash_block_size"),
    ("vllm.v1.outputs:KVConnectorOutput", "failed_recving"),
    ("vllm.v1.request:Request", "skip_reading_prefix_cache"),
)
