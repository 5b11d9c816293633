"""One rank of an engine with no model: vLLM's own cache specs, references and pointers, and kvpool's worker."""

import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import vllm.v1.worker.gpu_worker  # noqa: F401 (a worker imports it, which fails while torch.cuda is simulated)
from vllm.config.model_arch import ModelArchitectureConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.canonical_mapping import derive_canonical_mappings
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, CanonicalKVCacheTensor, GPULoadStoreSpec
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

from kvpool.engine.job_slots import JobSlots
from kvpool.engine.weights.lora_files import RankLoras
from kvpool.engine.weights.state import WeightState
from kvpool.vllm.adapter.kv_heads import map_layers
from kvpool.vllm.adapter.pages import RankReport, plan_slot_part
from kvpool.vllm.connector import KVPoolConnector

TOKENS, HEAD_SIZE = 16, 128


def model(heads, **hf_config):
    """`heads` is a number, or one for each layer."""
    per_layer = heads if isinstance(heads, list) else [heads]
    fields = dict.fromkeys(ModelArchitectureConfig.__dataclass_fields__) | {"total_num_hidden_layers": len(per_layer)}
    layers = [object.__new__(ModelArchitectureConfig) for _ in per_layer]
    for layer, count in zip(layers, per_layer, strict=True):
        vars(layer).update(fields, total_num_kv_heads=count)
    architecture = layers[per_layer.index(max(per_layer))]
    if len(set(per_layer)) > 1:
        architecture.per_layer_overrides = [{"total_num_kv_heads": count} for count in per_layer]
    return SimpleNamespace(
        model_arch_config=architecture,
        hf_text_config=SimpleNamespace(**hf_config),
        get_total_num_kv_heads=lambda: architecture.total_num_kv_heads,
    )


class Rank:
    """`heads` has each layer's true number of KV heads. With a `draft` model, the last layer is that model's.

    Each layer has a storage of its own, as on CUDA.
    """

    def __init__(self, heads, *, rank=0, ranks=1, target=None, draft=None, blocks=8):
        names = [f"model.layers.{at}.self_attn.attn" for at in range(len(heads))]
        specs = {
            name: AttentionSpec(
                block_size=TOKENS, num_kv_heads=max(1, count // ranks), head_size=HEAD_SIZE, dtype=torch.bfloat16
            )
            for name, count in zip(names, heads, strict=True)
        }
        tensors = {
            name: torch.empty(blocks, spec.num_kv_heads, TOKENS, 2 * HEAD_SIZE, dtype=spec.dtype)
            for name, spec in specs.items()
        }
        parallel = SimpleNamespace(
            rank=rank,
            world_size=ranks,
            tensor_parallel_size=ranks,
            prefill_context_parallel_size=1,
            decode_context_parallel_size=1,
            cp_kv_cache_interleave_size=1,
        )
        modules = {names[-1]: SimpleNamespace(is_draft_layer=draft is not None)}
        config = SimpleNamespace(
            parallel_config=parallel,
            model_config=target or model(heads[0]),
            speculative_config=SimpleNamespace(draft_model_config=draft),
            compilation_config=SimpleNamespace(static_forward_context=modules),
        )
        cache_config = SimpleNamespace(num_blocks=blocks, kv_cache_groups=[SimpleNamespace(kv_cache_specs=specs)])
        mappings = derive_canonical_mappings(config, cache_config, tensors)
        refs = [CanonicalKVCacheRef(at, specs[name].page_size_bytes, mappings[name]) for at, name in enumerate(names)]
        self.tensors = list(tensors.values())
        self.pages = [tensor.view(blocks, -1).view(torch.int8) for tensor in self.tensors]
        self.caches = CanonicalKVCaches([CanonicalKVCacheTensor(each, each.shape[1]) for each in self.pages], [refs])
        self.part = plan_slot_part(
            SimpleNamespace(replicated_layout=False, parallel=parallel),
            SimpleNamespace(layer_names=tuple(names)),
            refs,
            map_layers(config, cache_config, tensors, KVPoolConnector.config_reader.count_kv_heads),
        )
        self._report, self._ranks = RankReport("engine", rank, [self.part]), ranks
        self.weights = WeightState()

    def attach(self, pool):
        """No sidecar listens, so the worker is given its mapping."""
        with tempfile.TemporaryDirectory() as folder:
            self.worker = KVPoolConnector.worker_class(
                f"{folder}/socket", self._report, self._ranks, self.caches, RankLoras(self._report.rank), self.weights
            )
        self.pool, self.worker.jobs._attachment.mapping = pool, pool.mapping
        return self

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.worker.shutdown()

    def pointers(self, blocks):
        return resolve_device_pointers(GPULoadStoreSpec(blocks, [len(blocks)], [0]), self.caches)

    def transfer(self, slots):
        return JobSlots(self.pool.grant(np.array(slots)), np.array(slots), self.pool.rows.shape[1])

    def save(self, blocks, transfer):
        self.worker.submit_store(1, self.pointers(blocks), transfer)
        return self.outcome()

    def load(self, blocks, transfer):
        self.worker.submit_load(1, transfer, self.pointers(blocks))
        return self.outcome()

    def outcome(self):
        self.worker.wait({1})
        (result,) = self.worker.get_finished()
        return result.success
