from kvpool.vllm.adapter.names import (
    IN_ALL_RELEASES,
    MANAGER,
    OFFLOADING,
    OFFLOADING_SCHEDULER,
    REQUEST_STATUS,
    SINCE_0_34,
    SINCE_0_35,
)

NAMES = (
    *IN_ALL_RELEASES,
    *SINCE_0_34,
    *SINCE_0_35,
    (MANAGER, "commit_hits on_step_end"),
    (OFFLOADING_SCHEDULER, "_store_finished_decode"),
    (REQUEST_STATUS, "key_index"),
    (f"{OFFLOADING}.scheduler", "_LookupProbe"),
    (f"{OFFLOADING}.state:_RequestKeyIndex", "get_position"),
    ("vllm.v1.request:Request", "has_failed_kv_load"),
    ("vllm.v1.kv_offload.base:OffloadingWorker", "make_compute_wait"),
    ("vllm.v1.kv_offload.cpu.platforms.cuda", "THRESHOLD_BYTES swap_blocks_batch"),
    ("vllm.renderers.online_renderer", "_OFFLOAD_ONLY_CONNECTORS"),
)
