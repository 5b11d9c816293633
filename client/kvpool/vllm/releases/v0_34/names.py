from kvpool.vllm.adapter.names import (
    CONNECTOR,
    CONNECTORS,
    IN_ALL_RELEASES,
    OFFLOADING,
    OFFLOADING_SCHEDULER,
    REQUEST_STATUS,
    SCHEDULER,
    SINCE_0_34,
    SPECS,
)
from kvpool.vllm.releases.v0_35.names import UNTIL_0_35

UNTIL_0_34 = (
    (f"{CONNECTORS}.multi_connector:MultiConnector", "get_handshake_metadata set_xfer_handshake_metadata_pp_aware"),
    (OFFLOADING_SCHEDULER, "_build_partial_tail_store_jobs _build_store_jobs _jobs"),
    (f"{OFFLOADING}.scheduler:GroupOffloadConfig", "kv_cache_spec"),
    ("vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator", "remove_skipped_blocks"),
    ("vllm.v1.core.single_type_kv_cache_manager:MambaManager", "_checkpoints req_to_blocks"),
    ("vllm.v1.kv_offload.base:ReqContext", "set_offload_key_position"),
    (f"{SPECS}:FullAttentionSpec", "non_causal"),
)
NAMES = (
    *IN_ALL_RELEASES,
    *SINCE_0_34,
    *UNTIL_0_35,
    *UNTIL_0_34,
    (CONNECTOR, "get_external_cache_hit_sources unregister_kv_caches"),
    (REQUEST_STATUS, "load_failed"),
    (f"{OFFLOADING}.common:OffloadingWorkerMetadata", "failed_jobs"),
    (SCHEDULER, "_aborted_kv_loads _next_waiting_queue _unreserve_parked"),
    (f"{SPECS}:AttentionSpec", "kv_head_major_slots"),
    ("vllm.config:VllmConfig", "num_hash_lookahead_tokens"),
    ("vllm.v1.request:Request", "skip_reading_external_kv"),
)
