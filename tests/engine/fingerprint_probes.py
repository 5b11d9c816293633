"""Runs in an engine's process: changes one thing at a time, and says what the plugin makes of it."""

import copy
import dataclasses
import functools
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import EngineArgs, ModelRegistry
from vllm.config import CacheConfig, EngramConfig, KVTransferConfig, SpeculativeConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker.cpu_worker import CPUWorker

from harness.engine import inside
from kvpool.engine.stand_down import Unsupported
from kvpool.engine.weights import buckets, naming
from kvpool.engine.weights.state import WeightState
from kvpool.vllm.adapter import fingerprint, rank_facts, refusals, weight_changes
from kvpool.vllm.adapter.weight_sources import weight_sources
from kvpool.vllm.connector import KVPoolConnector

READER = KVPoolConnector.config_reader
_config = None


def configure(model, **options):
    global _config
    _config = EngineArgs(model=model, **options).create_engine_config()


def known():
    return READER.known


def _changed(changes):
    """Return a copy of the configuration with other values at these paths, past vLLM's own checks."""
    config = copy.deepcopy(_config)
    for path, value in changes.items():
        *owners, name = path.split(".")
        if owners == ["engram_config"]:
            config.engram_config = EngramConfig()
        if owners == ["speculative_config"] and config.speculative_config is None:
            config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=2)
        setattr(functools.reduce(getattr, owners, config), name, value)
    return config


def snapshot(changes=None, env=None):
    with mock.patch.dict(os.environ, env or {}):
        return fingerprint.snapshot(_changed(changes or {}), READER)


def snapshot_with_a_new_field(value):
    """As if a later vLLM had given one of its configurations another field."""
    later = dataclasses.make_dataclass("CacheConfig", [("novelty", str, "off")], bases=(CacheConfig,))
    config = _changed({})
    config.cache_config.__class__, config.cache_config.novelty = later, value
    return fingerprint.snapshot(config, READER)


def refusal(changes, architecture=None, rocm=False):
    config = _changed(changes)
    if architecture:
        config.model_config._architecture = architecture
    rocm_platform = SimpleNamespace(is_cuda=lambda: False, is_cpu=lambda: False, device_name="rocm")
    try:
        with mock.patch.object(refusals, "current_platform", rocm_platform if rocm else refusals.current_platform):
            READER.check_engine(config)
    except Unsupported as error:
        return str(error)
    return None


def refusal_in_program(module):
    """As under `python -m module`."""
    with mock.patch.object(sys.modules["__main__"], "__spec__", importlib.util.find_spec(module)):
        return refusal({})


def refusal_of_spec(non_causal):
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheGroupSpec  # gone since 0.35

    spec = FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.float16, non_causal=non_causal)
    try:
        READER.layer_specs(SimpleNamespace(kv_cache_groups=[KVCacheGroupSpec(["layer"], spec)]))
    except Unsupported as error:
        return str(error)
    return None


def heads_beside_a_draft(draft_heads, env):
    """Return how many KV heads an unmarked layer is taken to have."""
    draft = _changed({"model_config.model_arch_config.total_num_kv_heads": draft_heads}).model_config
    config = _changed({"speculative_config.draft_model_config": draft})
    with mock.patch.dict(os.environ, env):
        return READER.count_kv_heads(config, "model.layers.4.self_attn.attn")


def reuses_a_clients_token_ids(model, kv_transfer_config=None, **options):
    """Return whether the chat route would take token ids from a request, in place of its rendered messages."""
    from vllm.renderers.online_renderer import _has_prompt_token_id_reuse_connector  # since 0.36

    theirs = kv_transfer_config and KVTransferConfig(**kv_transfer_config)
    config = EngineArgs(model=model, kv_transfer_config=theirs, **options).create_engine_config()
    assert "KVPoolConnector" in repr(config.kv_transfer_config)
    return _has_prompt_token_id_reuse_connector(SimpleNamespace(config=config))


def parts_as_if(*, capability=None, layer_dtype="auto", quantization=None, heads=None, portable=True):
    """Return the running engine's fingerprint's parts, had its rank found these on a GPU."""
    scheduler, rank = inside.connector(), get_kv_transfer_group()
    config, caches = rank._vllm_config, rank._kv_cache_config
    name = caches.kv_cache_groups[0].layer_names[-1]
    platform = SimpleNamespace(get_device_capability=lambda: capability and DeviceCapability(*capability))
    if heads:
        caches = copy.deepcopy(caches)
        specs = caches.kv_cache_groups[0].kv_cache_specs
        specs[name] = dataclasses.replace(specs[name], num_kv_heads=heads)
    with (
        mock.patch.object(rank_facts, "current_platform", platform),
        mock.patch.object(config.compilation_config.static_forward_context[name], "kv_cache_dtype", layer_dtype),
        mock.patch.object(config.model_config, "quantization", quantization),
    ):
        report = copy.copy(rank._report)
        report.facts = rank_facts.gather(config, caches, READER)
        report.slot_parts = [dataclasses.replace(part, portable=portable) for part in report.slot_parts]
        view = scheduler._cache_view
        return fingerprint.identify(config, view, [report], scheduler._settings, scheduler._snapshot).parts


def refusal_if_the_back_end_allows_no_connector():
    rank = get_kv_transfer_group()
    (backend,) = rank_facts.get_current_attn_backends(rank._vllm_config)
    with mock.patch.object(backend, "supports_kv_connector", return_value=False):
        try:
            rank_facts.gather(rank._vllm_config, rank._kv_cache_config, READER)
        except Unsupported as error:
            return str(error)
    return None


def rename_the_cache_dtype_while_loading(name):
    """As sparse MLA does, whose kernels a CPU lacks. A rank in a process of its own has its own configuration."""
    load = CPUWorker.load_model

    def load_and_rename(worker, **options):
        load(worker, **options)
        worker.cache_config.cache_dtype = name

    CPUWorker.load_model = load_and_rename


def register_model(architecture, name):
    sys.path.append(str(Path(__file__).parent / "foreign"))  # a package of its own, as a plugin's model has
    ModelRegistry.register_model(architecture, name)


def write_model(folder, **recipe):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**recipe)).save_pretrained(folder)


def _flip_weights(model):
    weight = model.model.layers[0].self_attn.qkv_proj.weight
    weight.data.copy_(weight.flip(0))


def flip_weights():
    inside.llm.apply_model(_flip_weights)


def counts_as_a_change(route):
    llm, watched = inside.llm, WeightState()
    rank = inside.core().model_executor.driver_worker
    routes = {
        "function": lambda: llm.collective_rpc(lambda worker: None),
        "apply_model": lambda: llm.apply_model(lambda model: None),
        "update_config": lambda: llm.collective_rpc("update_config", args=({},)),
        "unknown method": lambda: llm.collective_rpc("_weight_checksum_prefix"),
        "load_weights": lambda: rank.worker.model_runner.model.load_weights([]),
        "reset_mm_cache": llm.reset_mm_cache,
        "generate": lambda: inside.collect(inside.submit([5, 6, 7], 2)),
    }
    weight_changes.watch(watched, READER.known.calls, mock.Mock())
    routes[route]()
    return watched.changed


def why_unnamed(stamp, *, before_loading=True):
    try:
        naming.identify(
            weight_sources(_config),
            socket_path="/dev/null/socket",
            earlier_stamp=stamp,
            stamped_before_loading=before_loading,
        )
    except Unsupported as error:
        return str(error)
    return None


def wait_for_buckets(seconds):
    buckets.LIST_SECONDS = seconds
