"""Every field of vLLM's configuration, by the name of its class."""

from kvpool.vllm.adapter.known import COVERED, FINGERPRINTED, HARMLESS, NESTED, QUANTIZED, REFUSED, Table, table

FIELDS: dict[str, Table] = {
    "VllmConfig": table(
        (
            NESTED,
            "Judged field by field.",
            """model_config cache_config parallel_config scheduler_config device_config load_config offload_config
            attention_config aux_output_config engram_config mamba_config kernel_config lora_config
            speculative_config watermark_config diffusion_config structured_outputs_config observability_config
            logging_config compilation_config profiler_config kv_transfer_config kv_events_config ec_events_config
            ec_transfer_config ec_manager_config reasoning_config watchdog_config""",
        ),
        (FINGERPRINTED, "Platforms and models read what they like from it.", "additional_config"),
        (COVERED, "`hashing`.", "num_hash_lookahead_tokens"),
        (COVERED, "Made of what `model` and `weights` cover.", "quant_config"),
        (REFUSED, "Lets the weights change.", "weight_transfer_config"),
        (HARMLESS, "Sets defaults of other fields, which are judged.", "optimization_level performance_mode"),
        (HARMLESS, "Concerns the process.", "instance_id shutdown_timeout"),
    ),
    "ModelConfig": table(
        (COVERED, "`weights` names what lies there.", "model model_weights revision"),
        (COVERED, "`weights`, where they are random. Otherwise it only affects sampling.", "seed"),
        (
            COVERED,
            "`model` has the configuration that results.",
            "hf_config hf_text_config hf_config_path hf_overrides config_format",
        ),
        (
            COVERED,
            "`model`.",
            "quantization quantization_config model_impl model_class_overrides code_revision disable_sliding_window",
        ),
        (COVERED, "`dtype`.", "dtype"),
        (FINGERPRINTED, "Changes the model's code or layers.", "convert trust_remote_code"),
        (NESTED, "Judged field by field.", "multimodal_config pooler_config"),
        (REFUSED, "Only a model that generates has a KV cache.", "runner"),
        (REFUSED, "A process cannot be saved while it is attached to a sidecar.", "checkpoint_prepare_on_startup"),
        (
            HARMLESS,
            "A limit. The models that compute by it are listed in `model_code`.",
            "max_model_len spec_target_max_model_len",
        ),
        (
            HARMLESS,
            "Defaults for sampling. The models that read more there are listed in `model_code`.",
            "generation_config override_generation_config",
        ),
        (
            HARMLESS,
            "Acts before the block hashes, which cover tokens, media and embeddings.",
            """tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init enable_prompt_embeds io_processor_plugin
            renderer_num_workers allowed_local_media_path allowed_media_domains""",
        ),
        (
            HARMLESS,
            "Acts after the last layer.",
            """word_embeddings_untied_by_checkpoint return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel
            enable_trace_replay masked_token_ids logits_processors""",
        ),
        (
            HARMLESS,
            "Manages memory. A sleep that discards weights is noticed by `rank_sleep`.",
            """sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph enable_nccl_comm_suspend
            enable_cumem_allocator enable_sleep_mode""",
        ),
        (HARMLESS, "Picks or tunes kernels of equal precision.", "enforce_eager"),
        (
            HARMLESS,
            "A name, a permission or a mark of vLLM's own.",
            "served_model_name hf_token allow_deprecated_quantization is_submodel_config",
        ),
    ),
    "ModelArchitectureConfig": table(
        (
            COVERED,
            "Derived from what `model` covers.",
            """architectures model_type text_model_type hidden_size total_num_hidden_layers total_num_attention_heads
            head_size vocab_size total_num_kv_heads num_experts num_experts_per_token quantization_config
            is_deepseek_mla is_mm_prefix_lm rswa_window derived_max_model_len_and_key per_layer_overrides""",
        ),
    ),
    "QuantizationConfigArgs": table(
        (COVERED, "`model` has all of it.", "linear moe ignore targets"),
    ),
    "QuantSpec": table(
        (COVERED, "`model` has all of it.", "weight activation hadamard_size fields_set"),
    ),
    "CacheConfig": table(
        (
            COVERED,
            "`dtype` has what each layer made of it.",
            "cache_dtype kv_cache_dtype_skip_layers mamba_cache_dtype mamba_ssm_cache_dtype",
        ),
        (
            COVERED,
            "`layout` has the groups and pages that result.",
            """block_size user_specified_block_size kv_cache_layout is_attention_free sliding_window
            mamba_page_size_padded skip_page_size_padded mamba_block_size effective_attention_block_size
            _block_size_resolved""",
        ),
        (
            COVERED,
            "`hashing`.",
            "prefix_caching_hash_algo prefix_match_unit hash_block_size cache_hit_alignment_tokens",
        ),
        (
            FINGERPRINTED,
            "Changes which states and layers are computed, or what a page holds.",
            "replayssm_buffer_len use_replayssm use_kda_recoverssm kv_sharing_fast_prefill swa_bounded_replay",
        ),
        (REFUSED, "Replaces every other connector.", "kv_offloading_size"),
        (
            HARMLESS,
            "Decides which blocks are kept.",
            """enable_prefix_caching prefix_cache_retention_interval enable_mamba_shared_prefix_checkpoint
            kv_offloading_backend""",
        ),
        (
            HARMLESS,
            "Decides how many blocks there are.",
            """gpu_memory_utilization num_gpu_blocks_override num_gpu_blocks num_cpu_blocks kv_cache_size_tokens
            kv_cache_max_concurrency kv_cache_memory_bytes enable_extensible_kv_cache _extensible_kv_cache_resolved""",
        ),
    ),
    "AttentionConfig": table(
        (COVERED, "`layout` has the back ends that result.", "backend backend_per_kind"),
        (
            FINGERPRINTED,
            "Changes the precision of queries, of scores or of the indexer's keys.",
            """use_trtllm_attention disable_flashinfer_q_quantization use_prefill_query_quantization
            trtllm_ragged_backend indexer_kv_dtype indexer_sparse_logits indexer_logits_dtype
            minimax_m3_msa_decode_backend""",
        ),
        (REFUSED, "HiSparse keeps blocks on the host.", "hisparse_config"),
        (REFUSED, "A block would depend on later tokens.", "use_non_causal"),
        (FINGERPRINTED, "May change what a rank's pages hold.", "indexer_decode_cp minimax_m3_indexer_cp"),
        (
            HARMLESS,
            "Picks or tunes kernels of equal precision.",
            """flash_attn_version flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv
            tq_max_kv_splits_for_cuda_graph mla_prefill_backend sparse_mla_shard_q sparse_mla_shard_q_mode
            sparse_mla_shard_q_min_tokens sparse_mla_force_mqa sparse_mla_prefill_workspace_factor flex_attn_block_m
            flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size""",
        ),
    ),
    "HiSparseConfig": table(
        (REFUSED, "HiSparse keeps blocks on the host.", "device_buffer_size eager_host_mirror"),
    ),
    "MambaConfig": table(
        (
            FINGERPRINTED,
            "Changes how states are rounded, at every token.",
            "enable_stochastic_rounding stochastic_rounding_philox_rounds",
        ),
        (HARMLESS, "Picks or tunes kernels of equal precision.", "backend ssu_algorithm prefill_backend"),
    ),
    "KernelConfig": table(
        (
            QUANTIZED,
            "Kernels for quantized weights differ in how they quantize activations.",
            """moe_backend linear_backend linear_backend_per_quant rdna_hybrid_w4a16_prefill_dequant
            b12x_moe_uncompressed_scales""",
        ),
        (
            FINGERPRINTED,
            "Runs other code in the model's place, or in another precision.",
            "monokernel step5_attention_backend",
        ),
        (NESTED, "Judged field by field.", "ir_op_priority"),
        (
            HARMLESS,
            "Picks or tunes kernels of equal precision.",
            """enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune enable_rocm_segmented_attn_autotune
            enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup enable_jit_warmup sparse_indexer_topk_backend
            flashinfer_sparse_mla_kernel""",
        ),
    ),
    "IrOpPriorityConfig": table(
        (
            HARMLESS,
            "Picks or tunes kernels of equal precision.",
            "rms_norm fused_add_rms_norm gelu_and_mul_sparse rotary_embedding rotary_embedding_query_only",
        ),
    ),
    "CompilationConfig": table(
        (FINGERPRINTED, "Lets the user's code rewrite the model's graph.", "inductor_passes"),
        (NESTED, "Judged field by field.", "pass_config dynamic_shapes_config"),
        (
            HARMLESS,
            "Compiling and capturing keep the function that is computed.",
            """mode debug_dump_path cache_dir compile_cache_save_format backend custom_ops ir_enable_torch_wrap
            splitting_ops compile_mm_encoder cudagraph_mm_encoder encoder_cudagraph_token_budgets
            encoder_cudagraph_max_token_budget encoder_cudagraph_max_vision_items_per_batch
            encoder_cudagraph_max_frames_per_batch cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes
            decoder_replay_trim_threshold compile_sizes compile_ranges_endpoints inductor_compile_config
            cudagraph_mode use_breakable_cudagraph cudagraph_num_of_warmups cudagraph_capture_sizes
            prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens
            decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests
            max_decode_cudagraph_capture_tokens cudagraph_copy_inputs cudagraph_specialize_lora
            use_inductor_graph_partition max_cudagraph_capture_size local_cache_dir fast_moe_cold_start
            enabled_custom_ops disabled_custom_ops traced_files compilation_time encoder_compilation_time
            static_forward_context static_all_moe_layers""",
        ),
    ),
    "PassConfig": table(
        (
            HARMLESS,
            "Fusing operations keeps the function that is computed.",
            """fuse_norm_quant fuse_act_quant fuse_attn_quant eliminate_noops fuse_allreduce_rms
            enable_qk_norm_rope_fusion fuse_rope_kvcache_cat_mla fuse_act_padding fuse_mla_dual_rms_norm
            fuse_rope_kvcache fuse_qk_norm_rope_kvcache rope_kvcache_fusion_max_token_num
            fi_allreduce_fusion_max_size_mb""",
        ),
    ),
    "DynamicShapesConfig": table(
        (HARMLESS, "Compiling keeps the function that is computed.", "type evaluate_guards assume_32_bit_indexing"),
    ),
    "CUDAGraphCaptureDefaults": table(
        (
            HARMLESS,
            "Capturing keeps the function that is computed.",
            "legacy_max_tokens max_prefill_tokens max_decode_requests max_decode_tokens",
        ),
    ),
    "ParallelConfig": table(
        (
            COVERED,
            "`shards`, unless the pages are the same under any of them.",
            """tensor_parallel_size pipeline_parallel_size decode_context_parallel_size dcp_kv_cache_interleave_size
            cp_kv_cache_interleave_size _allow_auto_resolve_cp_interleave_size world_size""",
        ),
        (
            REFUSED,
            "A slot holds the pages of all ranks, which must be in one pod and stay there.",
            "prefill_context_parallel_size enable_elastic_ep distributed_executor_backend nnodes",
        ),
        (REFUSED, "Other code in the ranks could change the weights unseen.", "worker_cls worker_extension_cls"),
        (
            HARMLESS,
            "A recovery reads experts from the files again, which `weight_changes` notices.",
            "enable_fault_tolerance",
        ),
        (NESTED, "Judged field by field.", "eplb_config fault_tolerance_config"),
        (
            HARMLESS,
            "Decides which rank computes what, and how the results travel.",
            """data_parallel_size data_parallel_size_local is_moe_model enable_hc_sp enable_expert_parallel
            enable_batch_sharded_sampling enable_ep_weight_filter enable_eplb expert_placement_strategy
            all2all_backend _all2all_backend_auto_one_sided mori_ep_v2 disable_custom_all_reduce
            enable_shm_tensor_arena elastic_ep_max_dp_size enable_dbo ubatch_size dbo_decode_token_threshold
            dbo_prefill_token_threshold dbo_schedule disable_nccl_for_dp_synchronization dcp_comm_backend
            dcp_q_replicate""",
        ),
        (
            HARMLESS,
            "Places, addresses or times the processes.",
            """data_parallel_rank data_parallel_rank_local data_parallel_master_ip data_parallel_rpc_port
            data_parallel_coordinator_startup_timeout_seconds dp_sync_interval data_parallel_master_port
            data_parallel_backend data_parallel_external_lb data_parallel_hybrid_lb max_parallel_loading_workers
            ray_workers_use_nsight ray_runtime_env placement_group master_addr master_port node_rank numa_bind
            _numa_bind_auto numa_bind_nodes numa_bind_cpus assigned_physical_gpu_ids distributed_timeout_seconds
            cpu_distributed_timeout_seconds rank _data_parallel_master_port_list _coord_store_port
            data_parallel_index _api_process_count _api_process_rank""",
        ),
    ),
    "EPLBConfig": table(
        (
            HARMLESS,
            "Moves experts between ranks, unchanged.",
            """window_size step_interval num_redundant_experts draft_num_redundant_experts log_balancedness
            log_balancedness_interval use_async policy communicator enable_migration_batching""",
        ),
    ),
    "FaultToleranceConfig": table(
        (
            HARMLESS,
            "Decides what becomes of requests after a fault.",
            "engine_recovery_timeout_sec request_failure_policy",
        ),
    ),
    "SchedulerConfig": table(
        (REFUSED, "Only a model that generates has a KV cache.", "runner_type"),
        (COVERED, "`layout` has the groups that result.", "disable_hybrid_kv_cache_manager"),
        (
            HARMLESS,
            "Decides when a token is computed, and beside which others.",
            """max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
            max_num_inflight_kv_loads max_async_kv_loads_per_step long_prefill_token_threshold
            long_prefill_token_threshold_adaptive pp_microbatch_min_tokens max_num_queued_reqs max_num_queued_tokens
            enable_chunked_prefill is_multimodal_model max_num_encoder_input_tokens encoder_cache_size policy
            disable_chunked_mm_input scheduler_cls scheduler_reserve_full_isl watermark prefill_schedule_interval
            cache_aware_admission_window cache_aware_admission_threshold async_scheduling async_scheduling_depth
            stream_interval""",
        ),
    ),
    "DeviceConfig": table(
        (COVERED, "`layout`.", "device device_type"),
    ),
    "LoadConfig": table(
        (
            COVERED,
            "`weights` has whatever selects other files.",
            "load_format model_loader_extra_config ignore_patterns",
        ),
        (
            HARMLESS,
            "Decides how the same files are read.",
            """download_dir safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
            device use_tqdm_on_load pt_load_map_location shuffle_safetensors_files""",
        ),
    ),
    "OffloadConfig": table(
        (NESTED, "Judged field by field.", "uva prefetch"),
        (HARMLESS, "Decides where the weights are kept.", "offload_backend"),
    ),
    "UVAOffloadConfig": table(
        (HARMLESS, "Decides where the weights are kept.", "cpu_offload_gb cpu_offload_params"),
    ),
    "PrefetchOffloadConfig": table(
        (
            HARMLESS,
            "Decides where the weights are kept.",
            "offload_group_size offload_num_in_group offload_prefetch_step offload_params",
        ),
    ),
    "EngramConfig": table(
        (
            REFUSED,
            "Weights are read at each step from files or other engines, where they can change unseen.",
            "disk_offload peer_group_size",
        ),
        (
            HARMLESS,
            "Decides where the weights are kept.",
            """cpu_offload embedding_across_dp dp_shared_memory use_thp peer_group_transport peer_group_fetch
            peer_group_rdma_inflight peer_group_thp_dir peer_group_store""",
        ),
    ),
    "LoRAConfig": table(
        (
            COVERED,
            "Decides how an adapter applies. It is in the adapter's content, so the base model's blocks stay shared.",
            """lora_dtype target_modules enable_embedding_modules enable_tower_connector_lora
            enable_mixed_moe_lora_format enable_moe_shared_loras""",
        ),
        (
            HARMLESS,
            "Sizes buffers, or picks among kernels for one function.",
            """max_lora_rank max_expert_lora_rank max_loras max_cpu_loras max_lora_cls_labels split_k_reduction
            fully_sharded_loras specialize_active_lora""",
        ),
        (HARMLESS, "Picks a request's adapter, which the request then names like any other.", "default_mm_loras"),
    ),
    "SpeculativeConfig": table(
        (
            COVERED,
            "`drafts`, if the draft has layers.",
            """method custom_method quantization kv_cache_dtype index_share_for_mtp_iteration speculator_options
            draft_tensor_parallel_size draft_decode_context_parallel_size""",
        ),
        (COVERED, "`weights` names what lies there.", "model subfolder revision code_revision"),
        (COVERED, "`layout` has the back ends and pages that result.", "attention_backend num_speculative_tokens"),
        (NESTED, "Judged field by field.", "draft_model_config draft_load_config"),
        (
            HARMLESS,
            "Copies of the engine's own, which are judged.",
            "target_model_config target_parallel_config draft_parallel_config",
        ),
        (
            HARMLESS,
            "Decides which tokens are proposed and accepted. A block's hash names those that were.",
            """enforce_eager draft_enable_eplb resolved_draft_num_redundant_experts tensor_parallel_size moe_backend
            max_model_len draft_lm_head_quantization use_local_argmax_reduction prompt_lookup_max prompt_lookup_min
            parallel_drafting num_speculative_tokens_per_batch_size suffix_decoding_max_tree_depth
            suffix_decoding_max_cached_requests suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor
            suffix_decoding_min_token_prob rejection_sample_method synthetic_acceptance_rates
            synthetic_acceptance_length enable_adaptive_verification prefill_context_kv_only draft_sample_method
            dspark_draft_topk xpress_topc fly_window_size fly_entropy_threshold fly_entropy_top_k""",
        ),
    ),
    "MultiModalConfig": table(
        (
            FINGERPRINTED,
            "Changes what the model makes of an input with the same hash.",
            "media_io_kwargs mm_processor_kwargs mm_encoder_attn_dtype video_pruning_rate video_pruning_method",
        ),
        (
            FINGERPRINTED,
            "Such a decode engine is sent the blocks of images that its hashes do not name.",
            "language_model_only",
        ),
        (COVERED, "`model` has the file's content.", "mm_encoder_fp8_scale_path"),
        (REFUSED, "At 0, and without the prefix cache, vLLM does not hash media.", "mm_processor_cache_gb"),
        (REFUSED, "An encoder alone has no KV cache.", "mm_encoder_only"),
        (
            HARMLESS,
            "Acts before the block hashes, which cover media and embeddings.",
            "limit_per_prompt enable_mm_embeds allow_missing_mm_embeddings mm_hasher_algorithm interleave_mm_strings",
        ),
        (
            HARMLESS,
            "Picks or tunes kernels of equal precision.",
            "mm_device_do_normalize mm_encoder_tp_mode mm_encoder_attn_backend",
        ),
        (
            HARMLESS,
            "Concerns memory, caches of inputs, or a file that is only written.",
            """mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name
            mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin skip_mm_profiling mm_tensor_ipc
            mm_ipc_gpu_memory_gb""",
        ),
    ),
    "KVTransferConfig": table(
        (REFUSED, "Only NIXL may stand beside the pool.", "kv_connector kv_connector_module_path"),
        (
            HARMLESS,
            "Decides how blocks travel. They arrive in this engine's layout.",
            """engine_id kv_buffer_device kv_role kv_port kv_connector_extra_config enable_permute_local_kv
            kv_load_failure_policy""",
        ),
    ),
    "ECTransferConfig": table(
        (FINGERPRINTED, "Another engine encodes this one's media.", "ec_connector ec_connector_module_path"),
        (
            HARMLESS,
            "Decides how encoded media travel.",
            """engine_id ec_buffer_device ec_buffer_size ec_role ec_ip ec_port ec_connector_extra_config
            mm_encoder_output_widths""",
        ),
    ),
    "EncoderCacheManagerConfig": table(
        (FINGERPRINTED, "The user's code supplies encoded media.", "encoder_cache_manager_cls manager_config"),
    ),
    "AuxOutputConfig": table(
        (
            HARMLESS,
            "Only observes. vLLM shortens a hit to the blocks whose routed experts it has.",
            "enable_return_routed_experts max_bytes",
        ),
    ),
    "DiffusionConfig": table(
        (
            REFUSED,
            "A diffusion model's blocks depend on later tokens.",
            "canvas_length max_denoising_steps model_options",
        ),
    ),
    "PoolerConfig": table(
        (
            HARMLESS,
            "Acts after the last layer.",
            """task pooling_type seq_pooling_type tok_pooling_type use_activation enable_flash_late_interaction
            dimensions enable_chunked_processing max_embed_len logit_mean logit_sigma step_tag_id returned_token_ids""",
        ),
    ),
    "WatermarkConfig": table(
        (
            HARMLESS,
            "Acts after the last layer.",
            """key key_file algorithm alpha context_width deduplicate_contexts deduplicate_contexts_max_history prf
            allow_target_only_watermarking enforce""",
        ),
    ),
    "StructuredOutputsConfig": table(
        (
            HARMLESS,
            "Acts after the last layer.",
            """backend disable_any_whitespace disable_additional_properties reasoning_parser reasoning_parser_plugin
            enable_in_reasoning""",
        ),
    ),
    "ReasoningConfig": table(
        (
            HARMLESS,
            "Acts after the last layer.",
            """reasoning_parser reasoning_start_str reasoning_end_str _reasoning_start_token_ids
            _reasoning_end_token_ids _natural_reasoning_end_token_ids _enabled""",
        ),
    ),
    "WeightTransferConfig": table(
        (REFUSED, "Lets the weights change.", "backend"),
    ),
    "ObservabilityConfig": table(
        (
            HARMLESS,
            "Only observes.",
            """show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces
            per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample custom_histogram_buckets
            cudagraph_metrics enable_layerwise_nvtx_tracing enable_mfu_metrics enable_mm_processor_stats
            enable_logging_iteration_details jit_monitor_mode jit_monitor_verbose""",
        ),
    ),
    "LoggingConfig": table(
        (HARMLESS, "Only observes.", "log_level formatter configure_logging pylogging_config_file"),
    ),
    "ProfilerConfig": table(
        (
            HARMLESS,
            "Only observes.",
            """profiler torch_profiler_dir torch_profiler_activities proton_profiler_dir proton_context proton_data
            proton_backend proton_mode proton_hook proton_output_format proton_graph_attribution
            torch_profiler_with_stack torch_profiler_with_flops torch_profiler_use_gzip
            torch_profiler_dump_cuda_time_total torch_profiler_record_shapes torch_profiler_with_memory
            capture_torch_profiler detailed_trace_annotation ignore_frontend delay_iterations max_iterations
            warmup_iterations active_iterations wait_iterations""",
        ),
    ),
    "WatchdogConfig": table(
        (HARMLESS, "Only observes.", "timeout check_interval dump_dir"),
    ),
    "KVEventsConfig": table(
        (
            HARMLESS,
            "Only observes.",
            "publisher endpoint replay_endpoint buffer_steps hwm max_queue_size topic enable_kv_cache_events",
        ),
    ),
    "ECEventsConfig": table(
        (
            HARMLESS,
            "Only observes.",
            "publisher endpoint replay_endpoint buffer_steps hwm max_queue_size topic enable_ec_cache_events",
        ),
    ),
}
