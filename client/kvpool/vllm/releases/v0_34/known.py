"""How the settings of vLLM 0.34 differ from those of 0.35."""

from kvpool.vllm.adapter.known import COVERED, FINGERPRINTED, HARMLESS, REFUSED, table
from kvpool.vllm.adapter.known.classified import Classified
from kvpool.vllm.releases.v0_35 import known as newer

_ADDED = Classified(
    fields={
        "ModelConfig": table((HARMLESS, "Picks kernels of equal precision, if anything.", "disable_cascade_attn")),
        "CacheConfig": table(
            (REFUSED, "A model with recurrent state needs `align`, which the prefix cache sets.", "mamba_cache_mode"),
            (HARMLESS, "Concerns another connector, which is refused.", "simple_cpu_offload_num_blocks"),
        ),
        "AttentionConfig": table((HARMLESS, "Has no effect.", "indexer_tp_shard_min_rows")),
        "SpeculativeConfig": table(
            (
                FINGERPRINTED,
                "Reuses draft pages that were computed for another next token.",
                "disable_eagle_block_drop",
            ),
            (COVERED, "`hashing`.", "disable_lookahead_block_hashes"),
        ),
    },
    variables=table(
        (HARMLESS, "Compiling keeps the function that is computed.", "VLLM_ENABLE_PREGRAD_PASSES"),
        (
            HARMLESS,
            "Read only on devices other than CUDA and CPUs, which are refused.",
            "FLASH_ATTENTION_TRITON_AMD_ENABLE VLLM_XPU_FORCE_N_CONTIG_WEIGHT",
        ),
    ),
    calls=table((HARMLESS, "Only reads.", "get_kv_cache_spec get_simple_cpu_offload_num_cpu_blocks")),
    in_any_model=table(
        (HARMLESS, "Decides whether a media encoder is captured in a graph.", "enable_mm_embeds"),
        (HARMLESS, "Read only on ROCm, which is refused.", "MONO_DRAFTER"),
    ),
    by_module={
        "max_model_len": table(
            (
                HARMLESS,
                "Bounds the graphs of a media encoder.",
                """models.deepseek_v41.common.vl_cudagraph models.ernie45_vl models.glm4_1v models.kimi_k25
                models.kimi_k3.nvidia.model models.kimi_vl models.minimax_m3.common.encoder_cudagraph""",
            )
        )
    },
)

KNOWN = newer.KNOWN.amended(_ADDED).without(
    classes="CUDAGraphCaptureDefaults ECEventsConfig",
    fields={
        "AttentionConfig": "sparse_mla_shard_q_mode",
        "DiffusionConfig": "model_options",
        "EPLBConfig": "draft_num_redundant_experts",
        "EngramConfig": """peer_group_fetch peer_group_rdma_inflight peer_group_size peer_group_store peer_group_thp_dir
        peer_group_transport""",
        "FaultToleranceConfig": "request_failure_policy",
        "IrOpPriorityConfig": "rotary_embedding rotary_embedding_query_only",
        "KernelConfig": """b12x_moe_uncompressed_scales enable_flashinfer_mm_encoder_autotune
        flashinfer_sparse_mla_kernel step5_attention_backend""",
        "LoRAConfig": "enable_embedding_modules max_expert_lora_rank split_k_reduction",
        "MambaConfig": "prefill_backend",
        "ModelConfig": "masked_token_ids",
        "MultiModalConfig": "mm_shm_cache_buffer_name",
        "ParallelConfig": """_all2all_backend_auto_one_sided data_parallel_coordinator_startup_timeout_seconds
        dbo_schedule""",
        "SchedulerConfig": "async_scheduling_depth max_async_kv_loads_per_step pp_microbatch_min_tokens",
        "SpeculativeConfig": "draft_enable_eplb prefill_context_kv_only resolved_draft_num_redundant_experts subfolder",
        "VllmConfig": "ec_events_config",
        "WatermarkConfig": "key_file",
    },
    variables="""FA_DISABLE_S_PING_PONG FLASHINFER_CACHE_DIR FLASHINFER_SM107_MEGA_CHECK_ROUTES
    FLASH_ATTENTION_BWD_PACK_GQA FLASH_ATTENTION_BWD_TILE_N FLASH_ATTENTION_HD256_GENERIC_BWD FLASH_ATTENTION_MLA_1CTA
    FLASH_ATTENTION_SM100_BACKEND HSA_TOOLS_LIB KMP_BLOCKTIME KMP_TPAUSE VLLM_K3_SHARDED_MARKOV VLLM_KIMI_K3_DSA_LL64
    VLLM_MAX_MEDIA_PREPROCESSING_BYTES VLLM_MAX_STOP_TOKEN_IDS VLLM_MAX_TOKENIZE_TOKENS VLLM_PP_TRANSPORT
    VLLM_RESIDUAL_SP_MIN_TOKENS VLLM_ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS VLLM_ROCM_ENGRAM_HIP_VMM
    VLLM_ROCM_MUSE_SP_MIN_TOKENS VLLM_ROCM_USE_AITER_FLYDSL_SPARSE_MLA VLLM_STRICT_QUANT_SCHEME
    VLLM_XPU_SUPPORT_FP8_QUERY""",
    calls="""get_kv_cache_layer_configs next_kv_transfer_poll_time notify_kv_cache_ready poll_kv_transfers probe_forward
    set_mamba_block_size""",
    in_any_model="""VLLM_DISABLE_PYNCCL VLLM_K3_SHARDED_MARKOV VLLM_MAX_AUDIO_DECODE_BYTES
    VLLM_MAX_MEDIA_PREPROCESSING_BYTES VLLM_RESIDUAL_SP_MIN_TOKENS VLLM_USE_NCCL_SYMM_MEM VLLM_USE_RUST_FRONTEND
    cudagraph_mm_encoder embedding_across_dp enable_extensible_kv_cache enable_fault_tolerance expert_placement_strategy
    fully_sharded_loras fuse_attn_quant is_moe_model long_prefill_token_threshold max_logprobs max_lora_rank max_loras
    max_num_scheduled_tokens peer_group_store prefill_backend prefill_context_kv_only rotary_embedding
    rotary_embedding_query_only scheduler_cls sparse_mla_shard_q_mode target_parallel_config use_breakable_cudagraph""",
    by_module={
        "max_model_len": """models.deepseek_ocr2 models.deepseek_v41.nvidia.ops.candidate_indexer
        models.deepseek_v41.nvidia.specialized_decode.ampere.indexer
        models.deepseek_v41.nvidia.specialized_decode.hopper.indexer models.glm5next.common.multimodal
        models.glm5next.nvidia.specialized_decode.runtime models.hy_v4.common.dfly_speculator
        models.hy_v4.common.mm_preprocess models.hy_v4.common.vl_cudagraph models.hy_v4_flash.common.indexpool_cache
        models.hy_v4_flash.nvidia.attention models.hy_v4_flash.nvidia.compressed_indexer models.inkling2.nvidia.dspark
        models.inkling2.nvidia.model models.interfaces models.lfm3_vl models.minimax_m3.nvidia.specialized_decode
        models.nemotron_dllm models.nemotron_shortcut.nvidia.sdsa.attention models.nemotron_shortcut.nvidia.sdsa.backend
        models.qwen3_omni_moe_thinker models.step5.nvidia.prims_ts models.step5.nvidia.sparse_attention""",
        "seed": "models.hy_v4_flash.common.engram",
        "try_get_generation_config": "models.diffusion_gemma_sampler models.nemotron_dllm",
    },
)
