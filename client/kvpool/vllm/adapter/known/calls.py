"""Every method that can be called on a rank by name, as `collective_rpc` does. A refused one ends the pool's use."""

from kvpool.vllm.adapter.known import HARMLESS, REFUSED, table

CALLS = table(
    (REFUSED, "Loads or clears weights.", "load_model reload_weights reset_weights"),
    (
        REFUSED,
        "Takes weights from a trainer.",
        """finish_weight_update init_weight_transfer_engine shutdown_weight_transfer_engine start_draft_weight_update
        start_weight_update update_weights""",
    ),
    (REFUSED, "Hands the model to the caller's code.", "apply_model get_draft_model get_model"),
    (REFUSED, "Changes settings that were fingerprinted.", "update_config update_environment_variables"),
    (REFUSED, "Reads experts from the files again, or from other ranks.", "elastic_ep_execute handle_ft_command"),
    (REFUSED, "Starts the rank anew.", "init_device init_worker"),
    (REFUSED, "Copies of a saved process would pass for one engine.", "checkpoint_prepare checkpoint_restore"),
    (HARMLESS, "Keeps the weights, except in the cases that `rank_sleep` tells apart.", "discard sleep wake_up"),
    (
        HARMLESS,
        "Runs the model.",
        """annotate_profile compile_or_warm_up_model determine_available_memory execute_dummy_batch execute_model
        probe_forward sample_tokens take_draft_token_ids""",
    ),
    (
        HARMLESS,
        "Concerns caches and connections.",
        """disable_extensible_kv_cache extend_kv_cache initialize_from_config
        next_kv_transfer_poll_time notify_kv_cache_ready poll_kv_transfers release_late_interaction_query_cache
        reset_encoder_cache reset_mm_cache set_kv_cache_layout set_kv_cache_reclaimable set_mamba_block_size shutdown
        synchronize_device update_max_model_len""",
    ),
    (HARMLESS, "`lora_ranks` sees each adapter that is loaded.", "add_lora list_loras pin_lora remove_lora"),
    (
        HARMLESS,
        "Only reads.",
        """check_health compute_weight_checksums extensible_kv_cache_unsupported_reason get_compilation_match_table
        get_encoder_timing_stats get_kv_cache_layer_configs get_kv_connector_handshake_metadata get_model_inspection
        get_supported_kv_cache_layouts get_supported_tasks has_incomplete_weight_update profile save_sharded_state
        save_tensorized_model supports_draft_weight_updates""",
    ),
)
