"""The names of vLLM's that the shared code overrides, wraps or reads. `releases.name_check` says why they are listed.

This module imports nothing, since it is read before anything else is known to work.
"""

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
OFFLOADING = f"{CONNECTORS}.offloading"
CONNECTOR = f"{CONNECTORS}.offloading_connector:OffloadingConnector"
OFFLOADING_SCHEDULER = f"{OFFLOADING}.scheduler:OffloadingConnectorScheduler"
REQUEST_STATUS = f"{OFFLOADING}.scheduler:RequestOffloadState"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
MANAGER = "vllm.v1.kv_offload.base:OffloadingManager"
SPECS = "vllm.v1.kv_cache_interface"

IN_ALL_RELEASES = (
    (
        CONNECTOR,
        """_max_loadable_tokens bind_kv_cache_manager build_connector_meta build_connector_worker_meta
        build_prom_metrics get_handshake_metadata get_num_new_matched_tokens handle_preemptions has_pending_push_work
        on_new_request register_kv_caches request_finished_all_groups reset_cache set_xfer_handshake_metadata_pp_aware
        update_connector_output update_state_after_alloc""",
    ),
    (f"{CONNECTORS}.multi_connector:MultiConnector", "_connectors sub_connectors"),
    (OFFLOADING_SCHEDULER, "_chunks_being_loaded _generate_job_id _lookup _req_status"),
    (
        REQUEST_STATUS,
        "finished_signaled max_offload_tokens num_locally_computed_tokens partial_tail_boundary transfer_jobs",
    ),
    (MANAGER, "lookup on_new_request on_schedule_end prepare_load reset_cache shutdown"),
    (
        SCHEDULER,
        """_free_blocks _holds_kv_blocks _preempt_request add_request defer_block_free deferred_frees
        failed_recving_kv_req_ids finish_requests finished_recving_kv_req_ids kv_holding_waiting max_num_active_reqs
        num_waiting_for_streaming_input requests reset_prefix_cache update_from_output""",
    ),
    (SCHEDULER, "block_size get_kv_connector kv_event_publisher"),
    ("vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator", "find_longest_cache_hit"),
    ("vllm.v1.core.kv_cache_manager:KVCacheManager", "kv_cache_event_metadata take_events"),
    ("vllm.distributed.kv_events:BlockStored", "extra_keys group_idx kv_cache_spec_kind lora_id lora_name"),
    ("vllm.v1.core.block_pool:BlockPool", "blocks cached_block_hash_to_block get_new_blocks"),
    ("vllm.v1.core.sched.output:SchedulerOutput", "kv_connector_block_state new_block_ids_to_zero"),
    ("vllm.v1.core.sched.output:SchedulerOutput", "scheduled_spec_decode_tokens"),
    ("vllm.v1.request:Request", "mm_features num_in_flight_tokens prompt_embeds replay_start update_block_hashes"),
    ("vllm._custom_ops", "swap_blocks_batch"),
    ("vllm.v1.worker.worker_base:WorkerWrapperBase", "execute_model"),
    ("vllm.v1.executor.multiproc_executor:WorkerProc", "_execute_worker_rpc"),
    ("vllm.v1.executor.uniproc_executor", "run_method"),
    ("vllm.lora.worker_manager", "get_adapter_absolute_path"),
    ("vllm.lora.worker_manager:LRUCacheWorkerLoRAManager", "_load_adapter lora_config"),
    ("vllm.lora.lora_model:LoRAModel", "loras"),
    ("vllm.lora.lora_weights:LoRALayerWeights", "lora_a lora_b"),
    ("vllm.lora.request:LoRARequest", "is_3d_lora_weight lora_int_id lora_name lora_path"),
    ("vllm.v1.engine.core:EngineCore", "add_lora model_executor scheduler"),
    ("vllm.v1.worker.worker_base:WorkerBase", "lora_config"),
    ("vllm.v1.engine.core:EngineCore", "_reset_caches collective_rpc release_kv_cache_memory sleep"),
    ("vllm.v1.engine.core:DPEngineCoreProc", "run_busy_loop"),
    ("torch.distributed.distributed_c10d", "_get_default_store"),
    ("vllm.config:ParallelConfig", "data_parallel_index"),
    # Not every layer or spec has these, so the fingerprint would leave out one that was renamed.
    ("vllm.model_executor.layers.attention_layer_base:AttentionLayerBase", "is_draft_layer"),
    (f"{SPECS}:AttentionSpec", "dtype head_size head_size_v kv_quant_mode num_kv_heads tokens_per_state"),
    (f"{SPECS}:MLAAttentionSpec", "cache_dtype_str model_version"),
    (f"{SPECS}:MambaSpec", "dtypes"),
)

# Where the adapters of older releases override the shared code, they do without these.
SINCE_0_34 = (
    ("vllm.v1.core.block_pool:BlockPool", "generate_event_extra_keys"),
    ("vllm.distributed.kv_events:BlockStored", "lookahead_token_ids"),
)
SINCE_0_35 = (
    (CONNECTOR, "get_external_cache_hit_sources on_kv_cache_ready unregister_kv_caches"),
    (OFFLOADING_SCHEDULER, "_job_statuses _remove_request _store_handlers access_mode"),
    (REQUEST_STATUS, "load_failed register_boundary_key"),
    (f"{OFFLOADING}.common:OffloadingWorkerMetadata", "failed_jobs"),
    ("vllm.v1.kv_offload.base:StoreTrigger", "ON_HANDOFF"),
    (SCHEDULER, "_aborted_kv_loads _next_waiting_queue _refresh_queued_workload _unreserve_parked"),
    ("vllm.v1.request:Request", "skip_reading_external_kv"),
    (f"{SPECS}:AttentionSpec", "kv_head_major_slots"),
)
