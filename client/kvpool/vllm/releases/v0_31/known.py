"""How the settings of vLLM 0.33, 0.32 and 0.31 differ, each from those of the next newer release."""

from kvpool.vllm.adapter.known import COVERED, FINGERPRINTED, HARMLESS, QUANTIZED, REFUSED, table
from kvpool.vllm.adapter.known.classified import Classified
from kvpool.vllm.releases.v0_34 import known as newer

_UNTIL_0_33 = Classified(
    fields={
        "SpeculativeConfig": table(
            (FINGERPRINTED, "Changes which tokens the draft model is given.", "use_heterogeneous_vocab"),
            (HARMLESS, "Decides beside which others a draft token is computed.", "disable_padded_drafter_batch"),
        )
    },
    variables=table(
        (QUANTIZED, "Quantizes the activations of Marlin's kernels.", "VLLM_MARLIN_INPUT_DTYPE"),
        (COVERED, "`settings` has the model runner that results.", "VLLM_USE_V2_MODEL_RUNNER"),
    ),
    calls=table((HARMLESS, "Only reads.", "get_cache_block_size_bytes")),
    in_any_model=table((HARMLESS, "Proposes tokens, past those that a block's hash names.", "parallel_drafting")),
)

IN_0_33 = newer.KNOWN.amended(_UNTIL_0_33).without(
    fields={
        "AttentionConfig": "indexer_decode_cp indexer_logits_dtype sparse_mla_shard_q sparse_mla_shard_q_min_tokens",
        "CacheConfig": "_extensible_kv_cache_resolved enable_extensible_kv_cache",
        "CompilationConfig": """decode_cudagraph_capture_request_sizes encoder_cudagraph_max_token_budget
        max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens max_prefill_cudagraph_capture_tokens
        prefill_cudagraph_capture_token_sizes use_breakable_cudagraph""",
        "EngramConfig": "disk_offload",
        "KernelConfig": "enable_rocm_aiter_gemm_warmup rdna_hybrid_w4a16_prefill_dequant",
        "LoadConfig": "shuffle_safetensors_files",
        "ModelConfig": "checkpoint_prepare_on_startup",
        "ParallelConfig": "_numa_bind_auto mori_ep_v2",
        "QuantSpec": "fields_set hadamard_size",
        "SchedulerConfig": "cache_aware_admission_threshold cache_aware_admission_window max_num_inflight_kv_loads",
        "SpeculativeConfig": """custom_method draft_decode_context_parallel_size speculator_options
        suffix_decoding_corpus_tokens""",
        "VllmConfig": "num_hash_lookahead_tokens",
        "WatermarkConfig": "enforce",
    },
    variables="""DG_JIT_NVCC_COMPILER DJ_JIT_NVCC_COMPILER FMHA_SM100_PREFILL_Q8KV4_LOCALITY_DOMAINS MC_MS_AUTO_DISC
    MONO_DN_BATCH MONO_DN_HOIST MONO_PTPC_CHUNK MONO_R2_OFF MONO_SPLIT_QHEADS MONO_UG_SCALE_PAIR MORI_ENABLE_SDMA
    NCCL_DISABLE_MEM_MANAGER THP_MEM_ALLOC_ENABLE TORCH_SYMM_MEM_DISABLE_MULTICAST VLLM_COMPILE_ON_ONE_RANK
    VLLM_CONFIDENTIAL_COMPUTE VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS
    VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP VLLM_FP8_MOE_REQUANT VLLM_FP8_MOE_REQUANT_ACT VLLM_ML4_FUSIONS
    VLLM_MOE_LOCALIZE_BACKFILL VLLM_MOONCAKE_STORE_SELECTIVE_LEASE VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD
    VLLM_MORI_EP_V2 VLLM_P2P_TRANSFER_STALL_TIMEOUT_S VLLM_RELOAD_MODE VLLM_ROCM_PARALLEL_INDEX_TOPK
    VLLM_SKINNY_GEMM_MAX_WEIGHT_BYTES VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB VLLM_USE_FUSED_MQA_TOPK
    VLLM_USE_LOCALITY_DOMAINS WITH_NVIDIA_PEERMEM""",
    calls="""disable_extensible_kv_cache extend_kv_cache extensible_kv_cache_unsupported_reason
    has_incomplete_weight_update set_kv_cache_reclaimable""",
    in_any_model="""MONO_DRAFTER VLLM_ALLREDUCE_USE_FLASHINFER VLLM_FLASHINFER_ALLREDUCE_BACKEND cpu_offload_gb
    custom_ops decode_cudagraph_capture_request_sizes draft_sample_method enable_batch_sharded_sampling enable_mm_embeds
    fuse_allreduce_rms is_multimodal_model is_submodel_config max_decode_cudagraph_capture_requests num_gpu_blocks
    num_gpu_blocks_override offload_group_size prefill_cudagraph_capture_token_sizes use_fp64_gumbel
    use_inductor_graph_partition""",
    by_module={
        "max_model_len": """models.deepseek_v41.nvidia.specialized_decode.runtime.warmup models.kimi_k3.nvidia.dsa
        models.kimi_k3.nvidia.ops.dcp_topk_merge models.kimi_k3.nvidia.specialized_decode.cutedsl.dsa.indexer
        models.kimi_k3.nvidia.specialized_decode.cutedsl.dsa.indexer_stage
        models.kimi_k3.nvidia.specialized_decode.cutedsl.dsa.prepared
        models.kimi_k3.nvidia.specialized_decode.drafter.model models.minimax_m3.nvidia.indexer_nvfp4
        models.mistral.nvidia.indexer models.muse_spark.nvidia.specialized_decode.runtime models.nemotron3_5_transcribe
        models.pixtral models.qwen4_exp.nvidia.qsa""",
    },
)

_UNTIL_0_32 = Classified(
    fields={
        "AuxOutputConfig": table(
            (REFUSED, "vLLM ends the engine if it lacks the routed experts of a hit.", "enable_return_routed_experts")
        )
    },
    variables=table(
        (
            HARMLESS,
            "Read only on ROCm or by Ray's executor, which are refused.",
            """RAY_CGRAPH_get_timeout VLLM_ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS VLLM_ROCM_AITER_MLA_DCP_VERIFY
            VLLM_ROCM_MONO_DECODE VLLM_ROCM_USE_AITER_FP4_ASM_GEMM VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE
            VLLM_USE_RAY_COMPILED_DAG_OVERLAP_COMM VLLM_USE_RAY_V2_EXECUTOR_BACKEND VLLM_USE_RAY_WRAPPED_PP_COMM""",
        )
    ),
)

IN_0_32 = IN_0_33.amended(_UNTIL_0_32).without(
    classes="WatchdogConfig",
    fields={
        "AttentionConfig": "indexer_tp_shard_min_rows minimax_m3_indexer_cp trtllm_ragged_backend",
        "CacheConfig": "simple_cpu_offload_num_blocks",
        "KernelConfig": "monokernel",
        "SpeculativeConfig": """disable_lookahead_block_hashes draft_lm_head_quantization fly_entropy_threshold
        fly_entropy_top_k fly_window_size xpress_topc""",
        "VllmConfig": "watchdog_config",
    },
    variables="""ARCH COMPILE_ONLY NCCL_RAS_ENABLE PYTORCH_ROCM_ARCH VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT
    VLLM_CHAT_TEMPLATE_FUEL VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD VLLM_HTTP_MAX_REQUEST_BODY_SIZE
    VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB VLLM_MINIMAX_M3_MSA_CUTLASS_MIN_BATCH
    VLLM_REQUEST_BODY_LOG_LEVEL VLLM_ROCM_MUSE_MOE_ONLINE_QUANT VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE
    VLLM_STEP5_SHARD_SP_SHARED_EXPERT""",
    calls="get_simple_cpu_offload_num_cpu_blocks",
    in_any_model="""VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD VLLM_STEP5_SHARD_SP_SHARED_EXPERT
    cudagraph_num_of_warmups enable_adaptive_verification enable_flashinfer_autotune enable_return_routed_experts
    fused_add_rms_norm kv_buffer_device kv_connector_extra_config policy publisher xpress_topc""",
    by_module={
        "max_model_len": """models.deepseek_v41.nvidia.specialized_decode.attention.indexer
        models.deepseek_v41.nvidia.specialized_decode.runtime.model_state models.deepseek_vl2
        models.kimi_k3.nvidia.specialized_decode.runtime models.muse_spark.nvidia.model models.step5.nvidia.model
        models.transformers.utils""",
        "secondary_weights": "models.clef_flash models.d3",
    },
)

_ONLY_0_31 = Classified(
    fields={
        "CacheConfig": table((COVERED, "`layout` has the groups that result.", "user_specified_mamba_block_size")),
        "PassConfig": table(
            (HARMLESS, "Decides which rank computes what.", "enable_sp fuse_gemm_comms sp_min_token_num")
        ),
        "ParallelConfig": table((HARMLESS, "Has no effect.", "sd_worker_cls")),
        "KVTransferConfig": table(
            (HARMLESS, "Decides how blocks travel.", "kv_buffer_size kv_ip kv_parallel_size kv_rank")
        ),
        "ECTransferConfig": table((HARMLESS, "Decides how encoded media travel.", "ec_parallel_size ec_rank")),
    },
    variables=table((HARMLESS, "Times the processes.", "VLLM_ENGINE_ITERATION_TIMEOUT_S")),
)

IN_0_31 = IN_0_32.amended(_ONLY_0_31).without(
    fields={
        "AttentionConfig": "sparse_mla_prefill_workspace_factor tokenspeed_mla_min_split_kv",
        "CacheConfig": "cache_hit_alignment_tokens hash_block_size",
        "CompilationConfig": """cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes
        decoder_replay_trim_threshold""",
        "ECTransferConfig": "mm_encoder_output_widths",
        "EPLBConfig": "enable_migration_batching",
        "KernelConfig": "enable_rocm_segmented_attn_autotune",
        "LoggingConfig": "formatter",
        "ModelConfig": "sleep_mode_offload_cudagraph",
        "ObservabilityConfig": "custom_histogram_buckets",
        "ParallelConfig": "enable_hc_sp enable_shm_tensor_arena",
        "PoolerConfig": "enable_flash_late_interaction",
    },
    variables="""CUDACXX FLYDSL_RUNTIME_CACHE_DIR FMHA_SM100_BLACKWELL_PREFILL FMHA_SM100_DECODE_Q8KV4_ARCH
    FMHA_SM100_DECODE_Q8KV4_DISABLE_QMUL4 FMHA_SM100_KVOUTER_CPP FMHA_SM100_PREFILL_Q8KV4_DISABLE_QMUL4
    MINIMAX_KERNELS_CUTE_AOT_CACHE MINIMAX_KERNELS_KVOUTER_COUNT_REPLICAS MINIMAX_KERNELS_KVOUTER_CPP
    MINIMAX_KERNELS_KVOUTER_DEBUG_ARTIFACTS MORI_SHMEM_HEAP_SIZE MSA_Q8KV4_SPLIT_MODE NCCL_GRAPH_REGISTER NCCL_NO_CACHE
    TORCH_EXTENSIONS_DIR VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE
    VLLM_P2P_HANDSHAKE_TIMEOUT_S VLLM_P2P_IDLE_TIMEOUT_S VLLM_P2P_MAX_PEERS VLLM_ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS
    VLLM_ROCM_MONO_DECODE VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4 VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA""",
    calls="compute_weight_checksums release_late_interaction_query_cache reset_weights shutdown_weight_transfer_engine",
    in_any_model="""all2all_backend cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes
    decoder_replay_trim_threshold enable_hc_sp enable_prompt_embeds target_model_config""",
    by_module={
        "max_model_len": "models.embedding_gemma2 models.voxtral_realtime",
        "original_max_model_len": "models.config",
        "secondary_weights": "models.clef_omni",
    },
)

KNOWN = {"0.31": IN_0_31, "0.32": IN_0_32, "0.33": IN_0_33}
