from kvpool.vllm.adapter.names import IN_ALL_RELEASES, REQUEST_STATUS, SINCE_0_34, SINCE_0_35

UNTIL_0_35 = (
    (REQUEST_STATUS, "req_context update_offload_keys"),
    ("vllm.v1.kv_offload.base:ReqContext", "get_offload_key_position"),
    ("vllm.v1.kv_offload.cpu.swap_blocks_triton", "THRESHOLD_BYTES swap_blocks_batch"),
)
NAMES = (*IN_ALL_RELEASES, *SINCE_0_34, *SINCE_0_35, *UNTIL_0_35)
