"""What models' own code reads of the settings that are otherwise harmless.

A model may compute by anything that it can see, as Llama 4 picks its attention temperature by --max-model-len.
Modules are named from below `vllm.model_executor` or `vllm`.
"""

from kvpool.vllm.adapter.known import COVERED, FINGERPRINTED, HARMLESS, REFUSED, Table, table

# Not fields, but as good as one to a model.
OTHER_READS = ("original_max_model_len", "secondary_weights", "seed", "try_get_generation_config")

# Whichever of vLLM's own models reads it.
IN_ANY_MODEL = table(
    (
        HARMLESS,
        "Sizes buffers and graphs.",
        """max_num_batched_tokens max_num_seqs max_num_scheduled_tokens max_num_encoder_input_tokens
        long_prefill_token_threshold enable_chunked_prefill async_scheduling num_gpu_blocks num_gpu_blocks_override
        enable_extensible_kv_cache limit_per_prompt""",
    ),
    (
        HARMLESS,
        "Shards layers, and places experts and tables.",
        """all2all_backend data_parallel_rank data_parallel_size dcp_q_replicate enable_dbo enable_eplb
        enable_expert_parallel enable_hc_sp expert_placement_strategy is_moe_model num_redundant_experts rank
        tensor_parallel_size ubatch_size target_parallel_config mm_encoder_tp_mode cpu_offload cpu_offload_gb
        offload_group_size dp_shared_memory embedding_across_dp peer_group_store use_thp""",
    ),
    (
        HARMLESS,
        "Registers layers, captures graphs, or picks kernels of equal precision.",
        """compile_mm_encoder cudagraph_capture_sizes cudagraph_decoder_replay cudagraph_mm_encoder cudagraph_mode
        cudagraph_num_of_warmups custom_ops decode_cudagraph_capture_request_sizes
        decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold enable_flashinfer_autotune
        enable_jit_warmup enforce_eager fast_moe_cold_start flash_attn_version fuse_allreduce_rms fuse_attn_quant
        max_cudagraph_capture_size max_decode_cudagraph_capture_requests mm_device_do_normalize
        mm_encoder_attn_backend moe_backend prefill_backend prefill_cudagraph_capture_token_sizes
        sparse_indexer_topk_backend sparse_mla_force_mqa sparse_mla_shard_q_mode splitting_ops
        static_forward_context use_breakable_cudagraph use_inductor_graph_partition
        VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD VLLM_DCP_Q_REPLICATE VLLM_MOE_SKIP_PADDING
        VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD VLLM_ENABLE_GEMM_RS VLLM_SPARSE_INDEXER_MAX_LOGITS_MB
        VLLM_USE_NCCL_SYMM_MEM VLLM_DISABLE_PYNCCL VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD
        VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION VLLM_ALLREDUCE_USE_FLASHINFER
        VLLM_FLASHINFER_ALLREDUCE_BACKEND VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_KIMI_K3_GEMM_AR
        VLLM_KIMI_K3_SHARD_SP_SHARED_EXPERT VLLM_RESIDUAL_SP_MIN_TOKENS VLLM_STEP5_SHARD_SP_SHARED_EXPERT""",
    ),
    (
        HARMLESS,
        "Prepares inputs, which the block hashes cover.",
        """allowed_local_media_path allow_missing_mm_embeddings enable_prompt_embeds is_multimodal_model
        mm_hasher_algorithm skip_tokenizer_init tokenizer tokenizer_mode tokenizer_revision hf_token download_dir
        VLLM_CACHE_ROOT VLLM_MAX_MEDIA_PREPROCESSING_BYTES VLLM_MAX_AUDIO_DECODE_DURATION_S
        VLLM_MAX_AUDIO_DECODE_BYTES VLLM_USE_RUST_FRONTEND""",
    ),
    (
        HARMLESS,
        "Samples, pools or proposes tokens, after the last layer.",
        """dspark_draft_topk xpress_topc draft_sample_method enable_adaptive_verification enable_batch_sharded_sampling
        logit_mean logprobs_mode max_logprobs reasoning_parser seq_pooling_type step_tag_id tok_pooling_type
        use_activation use_fp64_gumbel prefill_context_kv_only VLLM_K3_SHARDED_MARKOV""",
    ),
    (
        HARMLESS,
        "Concerns adapters alone, whose keys cover the LoRA configuration.",
        "fully_sharded_loras max_lora_rank max_loras",
    ),
    (
        HARMLESS,
        "Checks the set-up, words an error, or reaches settings that are judged.",
        """enable_fault_tolerance enable_return_routed_experts scheduler_cls enable_prefix_caching is_submodel_config
        enable_sleep_mode kv_buffer_device kv_connector_extra_config served_model_name target_model_config""",
    ),
    (
        HARMLESS,
        "Mostly the name of something else: a tensor's device, a layer, a function.",
        """alpha backend device fused_add_rms_norm key mode policy publisher rms_norm rotary_embedding
        rotary_embedding_query_only type window_size""",
    ),
)

# By setting, and then by the module that reads it.
BY_MODULE: dict[str, Table] = {
    "max_model_len": table(
        (COVERED, "Runs while the configuration is built, and what it sets is judged.", "models.config"),
        (COVERED, "`model` has what decides the attention temperature.", "models.llama4"),
        (
            COVERED,
            "`model` has what decides the RoPE factors.",
            "layers.rotary_embedding.phi3_long_rope_scaled_rope models.transformers.utils",
        ),
        (
            FINGERPRINTED,
            "Passes it to RoPE, whose scaling can depend on it.",
            """models.cohere_compass models.hy_v4_flash.nvidia.attention models.inkling2.nvidia.dspark
            models.minimax_m2 models.muse_spark.nvidia.model models.plamo3 models.step5.nvidia.model
            models.step5.nvidia.prims_ts models.step5.nvidia.sparse_attention""",
        ),
        (
            FINGERPRINTED,
            "Scales or cuts media by it.",
            """models.dots3_note.common.processor models.embedding_gemma2 models.glm5next.common.multimodal
            models.hy_v4.common.mm_preprocess models.nano_nemotron_vl models.nemotron3_5_transcribe models.voxtral
            models.voxtral_realtime""",
        ),
        (
            FINGERPRINTED,
            "Its attention's reach or sampling may depend on it.",
            """models.inkling.nvidia.attention models.inkling.nvidia.ops.fa4_rel_attention
            models.nemotron_shortcut.nvidia.sdsa.attention models.nemotron_shortcut.nvidia.sdsa.backend""",
        ),
        (
            REFUSED,
            "A diffusion model, whose blocks depend on later tokens.",
            "models.diffusion_gemma models.nemotron_dllm",
        ),
        (
            HARMLESS,
            "Bounds the graphs of a media encoder.",
            """models.deepseek_ocr models.deepseek_ocr2 models.deepseek_vl2 models.gemma3_mm models.gemma4_mm
            models.hy_v4.common.vl_cudagraph models.idefics3 models.inkling2.nvidia.model models.interfaces
            models.internvl models.lfm2_vl models.lfm3_vl models.minicpmv models.mllama4 models.pixtral
            models.qwen2_5_vl models.qwen2_vl models.qwen3_omni_moe_thinker models.qwen3_vl models.step3_vl""",
        ),
        (
            HARMLESS,
            "Sizes the buffers of a sparse attention's indexer, or of a decode kernel.",
            """models.deepseek_v2 models.deepseek_v32.attention models.deepseek_v4.attention
            models.deepseek_v4.common.ops.cache_utils models.deepseek_v4.compressor
            models.deepseek_v4.cpu.cpu_sparse models.deepseek_v4.nvidia.flashmla models.deepseek_v4.sparse_mla
            models.deepseek_v41.attention models.deepseek_v41.compressor
            models.deepseek_v41.nvidia.flash_mla_mega_attn models.deepseek_v41.nvidia.flashmla
            models.deepseek_v41.nvidia.ops.candidate_indexer
            models.deepseek_v41.nvidia.specialized_decode.ampere.indexer
            models.deepseek_v41.nvidia.specialized_decode.attention.indexer
            models.deepseek_v41.nvidia.specialized_decode.hopper.indexer
            models.deepseek_v41.nvidia.specialized_decode.runtime.model_state
            models.deepseek_v41.nvidia.specialized_decode.runtime.warmup models.glm5next.common.attention
            models.glm5next.nvidia.specialized_decode.runtime models.hy_v4.common.dfly_speculator
            models.hy_v4.nvidia.attention models.hy_v4_flash.common.indexpool_cache
            models.hy_v4_flash.nvidia.compressed_indexer models.kimi_k3.nvidia.dsa
            models.kimi_k3.nvidia.ops.dcp_topk_merge models.kimi_k3.nvidia.specialized_decode.cutedsl.dsa.indexer
            models.kimi_k3.nvidia.specialized_decode.cutedsl.dsa.indexer_stage
            models.kimi_k3.nvidia.specialized_decode.cutedsl.dsa.prepared
            models.kimi_k3.nvidia.specialized_decode.drafter.model models.kimi_k3.nvidia.specialized_decode.runtime
            models.minimax_m3.nvidia.indexer_nvfp4 models.minimax_m3.nvidia.specialized_decode
            models.mistral.nvidia.indexer models.muse_spark.nvidia.specialized_decode.runtime
            models.qwen4_exp.nvidia.qsa""",
        ),
    ),
    "original_max_model_len": table(
        (COVERED, "Runs while the configuration is built, and what it sets is judged.", "models.config"),
    ),
    "override_generation_config": table(
        (COVERED, "Runs while the configuration is built, and what it sets is judged.", "models.config"),
        (COVERED, "`model` has what decides the attention temperature.", "models.llama4"),
    ),
    "try_get_generation_config": table(
        (COVERED, "`model` has what decides the attention temperature.", "models.llama4"),
        (
            HARMLESS,
            "Takes settings for sampling from it.",
            """models.diffusion_gemma models.diffusion_gemma_sampler models.gemma4_mm models.gemma4_mtp
            models.gemma4_unified models.nemotron_dllm""",
        ),
    ),
    "seed": table(
        (
            HARMLESS,
            "Not the engine's, but one of the model's configuration.",
            "models.hy_v4_flash.common.engram models.qwen4_exp.nvidia.ngram_embedding",
        ),
    ),
    "secondary_weights": table(
        (
            COVERED,
            "`weights` covers the model's subfolders.",
            "models.clef_flash models.clef_omni models.d3 models.kimi_audio models.roberta",
        ),
        (REFUSED, "They come from other repositories, at whatever commit is the latest.", "models.ultravox"),
    ),
}
