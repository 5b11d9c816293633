"""Every setting of the rig's vLLM has a verdict, and one that has none counts. These tests start no engine."""

import pytest

from harness.engine.nursery import MODELS, engine_options
from kvpool.vllm.adapter.known import FINGERPRINTED, QUANTIZED, REFUSED

SOURCE, PROBES = "tests.engine.vllm_source", "tests.engine.fingerprint_probes"

pytestmark = [pytest.mark.conformance, pytest.mark.smoke]

# Each of these lists is for all releases together.
# The dataclasses in vllm.config that no field of VllmConfig holds directly.
NOT_NESTED = {
    "bases of others": "DiffusionModelOptions PublisherConfig _KVEventsToggle",
    "inside a field that has a verdict": """AmdKernelsConfig AudioDummyOptions BaseDummyOptions ImageDummyOptions
        ModelShareConfig Range VideoDummyOptions""",
    "of the API server": "MMTensorRefsConfig SpeechToTextConfig SpeechToTextParams",
}
READ_BY_LIBRARIES = {"NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"}
# The modules that read a variable by a computed name, by what they read.
COMPUTED_NAMES = {
    "VLLM_*, which count unless they have a verdict": "config.utils envs snapshot.attachments",
    "which devices, cores and ports to use": """engine.arg_utils platforms.interface triton_utils.importing
        utils.cpu_resource_utils v1.engine.core v1.engine.utils v1.executor.vllm_net_devices""",
    "any, to pass it on or put it back": "utils.nccl utils.ompmultiprocessing utils.system_utils",
    "any, to report it": "tracing.otel usage.usage_lib third_party.deep_gemm.testing.utils",
    "how to build kernels": """third_party.deep_gemm third_party.fmha_sm100.decode_q8kv4._build_utils
        third_party.fmha_sm100.prefill_q8kv4.build""",
    "those of a set-up that is refused": """_aiter_ops
        distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector
        distributed.kv_transfer.kv_connector.v1.mooncake_store.connector
        distributed.kv_transfer.kv_connector.v1.moriio.moriio_common distributed.weight_transfer.sharded_rdt_trainer
        model_executor.model_loader.weight_cache.warmup_cache.compiled ray.ray_env v1.executor.cuda_checkpoint_executor
        v1.executor.ray_env_utils v1.executor.ray_executor v1.executor.ray_executor_v2
        distributed.kv_transfer.kv_connector.v1.mooncake.store.connector
        distributed.kv_transfer.kv_connector.v1.mooncake.transfer.factory models.minimax_m3.amd.mono.envs
        models.qwen4_exp.amd.specialized_decode.mono.runner platforms.xpu preload.warmup_cache.compiled""",
}
# The modules that look whether there is a connector, by what comes of it.
LOOK_FOR_A_CONNECTOR = {
    "raises too late to be caught, so `refusals` comes first": """models.deepseek_v41.nvidia.model
        models.deepseek_v41.nvidia.specialized_decode models.hy_v4.common.dfly_speculator
        models.minimax_m3.nvidia.specialized_decode models.muse_spark.nvidia.specialized_decode.runtime
        models.step5.nvidia.model v1.attention.backends.utils v1.core.kv_cache_utils
        v1.executor.cuda_checkpoint_executor models.ergo.nvidia.specialized_decode entrypoints.cli.snapshot
        v1.engine.checkpoint_resources""",
    "raises while the configuration is built, which the plugin catches": "model_executor.models.config",
    "rules out back ends: ROCm's, and one that `rank_facts` notices": """models.qwen4_exp.nvidia.qsa
        v1.attention.backend v1.attention.selector""",
    "acts for other connectors only": """model_executor.layers.attention.sparse_mla_attention
        models.deepseek_v4.compressor platforms.cpu v1.executor.abstract v1.hisparse.layout""",
    "allows a request that `injection` closes again": """entrypoints.scale_out.token_in_token_out.serving
        renderers.online_renderer""",
    "sets up, calls or reports on the connector": """distributed.aux_output_connector.connector engine.arg_utils
        entrypoints.generate.base.serving entrypoints.llm model_executor.layers.attention.kv_transfer_utils
        utils.ompmultiprocessing v1.core.sched.scheduler v1.engine.core v1.engine.utils v1.metrics.loggers v1.utils
        v1.worker.cpu.kv_connector v1.worker.extensible_kv_cache v1.worker.gpu.kv_connector v1.worker.gpu_worker
        v1.worker.worker_base v1.executor.ray_executor v1.worker.gpu.model_states.default v1.worker.gpu_model_runner
        v1.worker.kv_connector_model_runner_mixin""",
}


@pytest.fixture(scope="module")
def vllm(nursery):
    with nursery.process() as process:
        process.call(f"{PROBES}:configure", str(MODELS / "dense"), **engine_options("dense", skip_tokenizer_init=True))
        yield process


@pytest.fixture(scope="module")
def known(vllm):
    return vllm.call(f"{PROBES}:known")


def names_in(groups):
    return {name for names in groups.values() for name in names.split()}


def test_every_field_has_a_verdict(vllm, known):
    found = {kind: names for kind, names in vllm.call(f"{SOURCE}:fields").items() if kind not in names_in(NOT_NESTED)}

    assert {kind: set(entries) for kind, entries in known.fields.items()} == found


def test_every_variable_has_a_verdict(vllm, known):
    fixed, computing = vllm.call(f"{SOURCE}:variables")

    assert set(known.variables) - READ_BY_LIBRARIES == fixed
    assert computing - {f"vllm.{module}" for module in names_in(COMPUTED_NAMES)} == set()


def test_every_read_in_a_models_code_has_a_verdict(vllm, known):
    reads = vllm.call(f"{SOURCE}:reads_of_models")

    assert [(name, module) for name, module, judged in reads if not judged] == []
    assert {*known.in_any_model, *known.by_module} == {name for name, _, _ in reads}
    assert sum(map(len, known.by_module.values())) == sum(name in known.by_module for name, _, _ in reads)


def test_every_call_on_a_rank_has_a_verdict(vllm, known):
    assert set(known.calls) == vllm.call(f"{SOURCE}:calls")


def test_every_place_that_looks_for_a_connector_is_accounted_for(vllm):
    assert vllm.call(f"{SOURCE}:modules_that_look_for_a_connector") - names_in(LOOK_FOR_A_CONNECTOR) == set()


def differing(vllm, changes=None, env=None, *, common=None):
    usual = vllm.call(f"{PROBES}:snapshot", common)
    changed = vllm.call(f"{PROBES}:snapshot", (common or {}) | (changes or {}), env)
    return {part: changed[part] for part in usual if changed[part] != usual[part]}


def test_a_field_without_a_verdict_counts_and_its_value_is_not_shown(vllm):
    unset, one, other = (vllm.call(f"{PROBES}:snapshot_with_a_new_field", value) for value in ("off", "s3cret", "b"))

    assert unset == vllm.call(f"{PROBES}:snapshot")
    assert len({repr(each["settings"]) for each in (unset, one, other)}) == 3
    assert "cache_config.novelty" in one["settings"][0]
    assert "s3cret" not in repr(one)


def test_a_variable_without_a_verdict_counts_and_its_value_is_not_shown(vllm):
    one, other = (differing(vllm, env={"VLLM_NOVELTY": value}) for value in ("s3cret", "b"))

    assert one["environment"][0] == "VLLM_NOVELTY"
    assert one != other
    assert "s3cret" not in repr(one)


def test_each_fingerprinted_variable_counts(vllm, known):
    names = [name for name, entry in known.variables.items() if entry.classification is FINGERPRINTED]

    assert [name for name in names if set(differing(vllm, env={name: "1"})) != {"environment"}] == []


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"additional_config": {"gdn_prefill_backend": "triton"}}, "settings"),
        ({"attention_config.use_prefill_query_quantization": True}, "settings"),
        ({"mamba_config.enable_stochastic_rounding": True}, "settings"),
        ({"model_config.model_arch_config.per_layer_overrides": [{"total_num_kv_heads": 1}]}, "model"),
    ],
)
def test_a_setting_that_can_change_the_bytes_counts(vllm, changes, part):
    assert set(differing(vllm, changes)) == {part}


def test_the_choice_of_kernels_counts_only_for_quantized_weights(vllm, known):
    assert known.variables["VLLM_USE_DEEP_GEMM"].classification is QUANTIZED
    kernels = {"kernel_config.moe_backend": "marlin"}, {"VLLM_USE_DEEP_GEMM": "0"}

    assert differing(vllm, *kernels) == {}
    assert set(differing(vllm, *kernels, common={"model_config.quantization": "fp8"})) == {"settings", "environment"}


def test_what_differs_between_the_pods_of_one_deployment_does_not_count(vllm):
    services = {
        f"{service}_{name}": value
        for service in ("VLLM", "VLLM_DECODE_2")
        for name, value in {
            "SERVICE_HOST": "10.0.0.7",
            "SERVICE_PORT": "8000",
            "SERVICE_PORT_HTTP": "8000",
            "PORT": "tcp://10.0.0.7:8000",
            "PORT_8000_TCP": "tcp://10.0.0.7:8000",
            "PORT_8000_TCP_ADDR": "10.0.0.7",
            "PORT_8000_TCP_PORT": "8000",
            "PORT_8000_TCP_PROTO": "tcp",
        }.items()
    }
    pod = {"HOSTNAME": "chat-1", "VLLM_HOST_IP": "10.1.2.3", "VLLM_DP_RANK": "1", "VLLM_API_KEY": "k", "HF_TOKEN": "t"}
    decode = {
        "parallel_config.all2all_backend": "deepep_low_latency",
        "parallel_config.data_parallel_rank": 1,
        "parallel_config.master_port": 1234,
        "model_config.enforce_eager": False,
        "model_config.max_model_len": 77,
        "scheduler_config.max_num_batched_tokens": 99,
        "speculative_config.prompt_lookup_max": 9,
    }

    assert differing(vllm, decode, services | pod) == {}


# A value of each refused field, and a word of the reason. The rest are tested in test_plugin.py, by their flags.
REFUSED_VALUES = {
    "attention_config.hisparse_config": ({}, "HiSparse"),
    "attention_config.use_non_causal": (True, "tokens before them"),
    "aux_output_config.enable_return_routed_experts": (True, "--enable-return-routed-experts"),
    "engram_config.disk_offload": (True, "disk_offload"),
    "engram_config.peer_group_size": (2, "peer_group_size"),
    "model_config.checkpoint_prepare_on_startup": (True, "--checkpoint-prepare-on-startup"),
    "parallel_config.distributed_executor_backend": ("external_launcher", "executor mp"),
    "parallel_config.enable_elastic_ep": (True, "--enable-elastic-ep"),
    "parallel_config.prefill_context_parallel_size": (2, "--prefill-context-parallel-size"),
    "parallel_config.worker_cls": ("trainer.Worker", "--worker-cls"),
    "parallel_config.worker_extension_cls": ("trainer.Extension", "--worker-extension-cls"),
}
REFUSED_IN = {  # where not in all releases
    "aux_output_config.enable_return_routed_experts": "<0.33",
    "engram_config.disk_offload": ">=0.34",
    "engram_config.peer_group_size": ">=0.35",
    "model_config.checkpoint_prepare_on_startup": ">=0.34",
}


def only(versions, *values):
    return pytest.param(*values, marks=pytest.mark.vllm(versions))


@pytest.mark.parametrize("path", [only(REFUSED_IN.get(path, ""), path) for path in REFUSED_VALUES])
def test_a_refused_field_is_refused(vllm, known, path):
    value, word = REFUSED_VALUES[path]
    owner, name = path.split(".")

    assert known.fields[owner.title().replace("_", "")][name].classification is REFUSED
    assert word in vllm.call(f"{PROBES}:refusal", {path: value})


@pytest.mark.vllm(">=0.33")
def test_routed_experts_are_no_cause_to_stand_down_where_vllm_shortens_a_hit(vllm):
    assert vllm.call(f"{PROBES}:refusal", {"aux_output_config.enable_return_routed_experts": True}) is None


@pytest.mark.parametrize("layout", ["LHBNC", "BHLNC"])
def test_a_layout_that_splits_pages_is_refused(vllm, layout):
    assert "page in one piece" in vllm.call(f"{PROBES}:refusal", {"cache_config.kv_cache_layout": layout})


def test_the_server_of_a_snapshot_is_refused(vllm):
    assert "vllm snapshot" in vllm.call(f"{PROBES}:refusal_in_program", "vllm.snapshot.server")
    assert vllm.call(f"{PROBES}:refusal_in_program", "vllm.entrypoints.cli.main") is None


@pytest.mark.vllm("<0.32")
@pytest.mark.parametrize(("mode", "refused"), [("all", True), ("align", False)])
def test_a_hybrid_model_is_refused_in_the_mamba_cache_mode_all(nursery, mode, refused):
    with nursery.process() as process:
        options = engine_options("mamba2", skip_tokenizer_init=True, enable_prefix_caching=True, mamba_cache_mode=mode)
        process.call(f"{PROBES}:configure", str(MODELS / "mamba2"), **options)

        assert ("--mamba-cache-mode align" in (process.call(f"{PROBES}:refusal", {}) or "")) is refused


@pytest.mark.vllm("<0.34")
def test_the_model_runner_counts(vllm):
    one, two = (vllm.call(f"{PROBES}:snapshot", None, {"VLLM_USE_V2_MODEL_RUNNER": value}) for value in "01")

    assert {part for part in one if one[part] != two[part]} == {"settings"}


@pytest.mark.vllm("<0.34")
@pytest.mark.parametrize(("runner_v2", "heads"), [("0", 8), ("1", 2)])
def test_a_layer_may_have_the_drafts_heads_where_the_runner_does_not_mark_them(vllm, runner_v2, heads):
    assert vllm.call(f"{PROBES}:heads_beside_a_draft", 8, {"VLLM_USE_V2_MODEL_RUNNER": runner_v2}) == heads


@pytest.mark.vllm("<0.35")
@pytest.mark.parametrize("non_causal", [True, False])
def test_a_model_of_any_name_is_refused_if_a_layer_attends_both_ways(vllm, non_causal):
    assert ("tokens before them" in (vllm.call(f"{PROBES}:refusal_of_spec", non_causal) or "")) is non_causal


@pytest.mark.parametrize(
    ("architecture", "refused"),
    [
        only("<0.33", "DeepseekV41ForCausalLM", False),
        only(">=0.33,<0.35", "DeepseekV41ForCausalLM", True),
        only("<0.34", "MuseSparkForConditionalGeneration", False),
        only("==0.34.*", "MuseSparkForConditionalGeneration", True),
        only("<0.35", "KimiK3ForConditionalGeneration", False),
    ],
)
def test_a_specialized_decode_is_refused_only_where_vllm_would_raise(vllm, architecture, refused):
    reason = vllm.call(
        f"{PROBES}:refusal", {"additional_config": {"decode_backend": "latency_specialized"}}, architecture
    )

    assert ("decode_backend" in (reason or "")) is refused


@pytest.mark.parametrize(
    "load_format", ["ipc_cache", "model_share", "modelexpress", "npcache", "tensorizer", "of_a_plugin"]
)
def test_a_loader_that_may_deliver_other_weights_than_the_files_is_refused(vllm, load_format):
    assert f"load format {load_format}" in vllm.call(f"{PROBES}:refusal", {"load_config.load_format": load_format})


def test_a_model_that_loads_further_weights_from_a_moving_branch_is_refused(vllm):
    assert "text_model_id" in vllm.call(f"{PROBES}:refusal", {"model_config.hf_config.text_model_id": "org/model"})


def test_rocm_is_refused_though_its_device_type_is_cuda(vllm):
    assert "runs on rocm" in vllm.call(f"{PROBES}:refusal", {"device_config.device_type": "cuda"}, rocm=True)


@pytest.mark.vllm(">=0.35")
@pytest.mark.parametrize(
    ("architecture", "refused"),
    [("DeepseekV41ForCausalLM", True), ("MiniMaxM3SparseForCausalLM", True), ("KimiK3ForConditionalGeneration", False)],
)
def test_a_monokernel_is_refused_only_where_vllm_would_raise(vllm, architecture, refused):
    reason = vllm.call(f"{PROBES}:refusal", {"kernel_config.monokernel": True}, architecture)

    assert ("--monokernel" in (reason or "")) is refused


@pytest.mark.vllm(">=0.35")
@pytest.mark.parametrize(("sources", "stages", "refused"), [([0], 2, True), ([0, 2], 2, False), ([0], 1, False)])
def test_deepseek_v41_is_refused_only_where_its_stages_relay_a_cache(vllm, sources, stages, refused):
    changes = {
        "parallel_config.pipeline_parallel_size": stages,
        "model_config.hf_config.compress_ratios": [1] * 4,
        "model_config.hf_config.kv_source_layer_ids": sources,
        "model_config.hf_config.index_source_layer_ids": sources,
    }

    reason = vllm.call(f"{PROBES}:refusal", changes, "DeepseekV41ForCausalLM")

    assert ("pipeline stage" in (reason or "")) is refused
