"""The settings that vLLM 0.36 has beside the shared ones."""

from kvpool.vllm.adapter.known import COVERED, FINGERPRINTED, HARMLESS, QUANTIZED, REFUSED, table
from kvpool.vllm.adapter.known.classified import SHARED, Classified

_FIELDS = {
    "VllmConfig": table(
        (REFUSED, "With peers it picks a load format that is refused. Without, they only read.", "model_share_config")
    ),
    "CacheConfig": table((FINGERPRINTED, "Changes what a window's page holds.", "sliding_window_cache_dtype")),
    "AttentionConfig": table(
        (FINGERPRINTED, "Picks kernels that `layout` cannot tell apart by name.", "flashinfer_paged_backend")
    ),
    "HiSparseConfig": table((REFUSED, "HiSparse keeps blocks on the host.", "auto_total_host_mem_gib")),
    "KernelConfig": table(
        (HARMLESS, "Read only on ROCm, which is refused.", "amd_kernels"),
        (HARMLESS, "Decides how tokens travel to their experts.", "deepep_v2_do_cpu_sync deepep_v2_do_expand"),
    ),
    "ParallelConfig": table((HARMLESS, "Times the processes.", "all2all_timeout_seconds")),
    "EPLBConfig": table((HARMLESS, "Moves experts between ranks, unchanged.", "initial_placement rebalance")),
    "SchedulerConfig": table(
        (
            HARMLESS,
            "Decides when a token is computed.",
            "enable_prefill_hold prefill_hold_max_wait prefill_hold_ttft_weight",
        )
    ),
    "LoadConfig": table((HARMLESS, "Frees memory after the files are read.", "release_weight_page_cache")),
    "SpeculativeConfig": table(
        (
            HARMLESS,
            "Decides which tokens are proposed and accepted. A block's hash names those that were.",
            "draft_temperature_scale prefill_skip_draft_verification",
        )
    ),
    "MultiModalConfig": table(
        (HARMLESS, "Concerns a file that is only written.", "mm_encoder_fp8_scale_save_every_wrap")
    ),
    "KVTransferConfig": table((HARMLESS, "Checks what NIXL transfers.", "enable_kv_checksum")),
    "AuxOutputConfig": table(
        (
            HARMLESS,
            "Decides how the routed experts are reported.",
            "compact_layers object_key_prefix object_store object_store_extra_config",
        )
    ),
    "KVEventsConfig": table((HARMLESS, "Only observes.", "_frontend_endpoint")),
}

_VARIABLES = table(
    (
        FINGERPRINTED,
        "Runs other code in the place of a model's layers.",
        """TRITON_INTERPRET VLLM_KIMI_K3_HYBRID_EP_MOE VLLM_KIMI_K3_LOW_LATENCY_DECODE ZAYA_CUTEDSL_CCA
        ZAYA_CUTEDSL_MARKOV ZAYA_CUTEDSL_ROUTER ZAYA_PERSISTENT_MARKOV ZAYA_SF_CANVAS_OVERLAP
        ZAYA_SF_CANVAS_OVERLAP_MAX_REQS ZAYA_SF_FA4_DECODE_MIN_REQS ZAYA_SF_FULL_MIXED ZAYA_SF_TRTLLM_ATTN
        ZAYA_SF_TRTLLM_BF16 ZAYA_SF_TRTLLM_BF16_MAX_REQS""",
    ),
    (
        QUANTIZED,
        "Kernels for quantized weights differ in how they quantize activations.",
        "ZAYA_TRTLLM_MXFP8_FUSE_FINALIZE ZAYA_TRTLLM_MXFP8_MAX_TOKENS ZAYA_TRTLLM_MXFP8_MIN_TOKENS",
    ),
    (
        HARMLESS,
        "Read only on devices other than CUDA and CPUs, which are refused.",
        """ROCPROFILER_REGISTER_FORCE_LOAD ROCP_TOOL_LIBRARIES VLLM_DSV41_EXPERT_COUNTS VLLM_ROCM_VIT_FP8_PAD_HEAD_DIM
        ZE_ENABLE_PCI_ID_DEVICE_ORDER ZE_FLAT_DEVICE_HIERARCHY""",
    ),
    (
        HARMLESS,
        "Read only by weight transfer or by another connector, which are refused.",
        "NCCL_LAUNCH_ORDER_IMPLICIT UCX_REG_NONBLOCK_MEM_TYPES",
    ),
    (
        COVERED,
        "Opens a store. `weights` names the weights that are found there, and the block hashes the media.",
        """AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_CONNECTION_STRING
        AZURE_STORAGE_ENDPOINT_SUFFIX AZURE_STORAGE_SAS_TOKEN""",
    ),
    (HARMLESS, "Capturing keeps the function that is computed.", "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME"),
    (HARMLESS, "Read only by DeepGEMM's tests.", "DG_JIT_DRY_RUN"),
)

_IN_ANY_MODEL = table(
    (
        HARMLESS,
        "Captures graphs, or picks kernels of equal precision.",
        """_all2all_backend_auto_one_sided disable_custom_all_reduce max_prefill_cudagraph_capture_tokens
        VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME VLLM_ROCM_USE_AITER""",
    ),
    (HARMLESS, "Samples or proposes tokens, after the last layer.", "draft_lm_head_quantization logits_processors"),
    (HARMLESS, "Checks the set-up.", "prefix_cache_retention_interval"),
)

_READS_OF_MAX_MODEL_LEN = table(
    (FINGERPRINTED, "Passes it to RoPE, whose scaling can depend on it.", "models.zaya.nvidia.attention"),
    (HARMLESS, "Bounds the graphs of a media encoder.", "models.nemotron_vl models.phi4siglip"),
    (
        HARMLESS,
        "Sizes the buffers, splits and graphs of an attention kernel.",
        """models.deepseek_v4.nvidia.flashinfer_sparse models.prefix_lm_utils models.zaya.nvidia.attention_ops
        models.zaya.nvidia.canvas models.zaya.nvidia.model models.zaya.nvidia.single_forward_attention""",
    ),
)

KNOWN = SHARED.amended(
    Classified(
        fields=_FIELDS,
        variables=_VARIABLES,
        calls=table((HARMLESS, "Only reads.", "flush_aux_output")),
        in_any_model=_IN_ANY_MODEL,
        by_module={"max_model_len": _READS_OF_MAX_MODEL_LEN},
    )
)
