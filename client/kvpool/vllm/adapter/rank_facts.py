"""What only a rank knows of its blocks' bytes. Loading a model edits the configuration, in the ranks alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.model_loader import get_model_cls
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from kvpool.engine.digests import digest
from kvpool.engine.stand_down import Unsupported
from kvpool.vllm.adapter import model_reads
from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.adapter.factors import Factors

_PLAIN_NAMES = ("auto", "float16", "bfloat16")
_PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32)
# Of a layer's spec, those that are the same under any tensor parallel size.
_ENCODING = (
    "cache_dtype_str",
    "dtype",
    "dtypes",
    "head_size",
    "head_size_v",
    "kv_head_major_slots",
    "kv_quant_mode",
    "model_version",
    "tokens_per_state",
)


@dataclass(frozen=True)
class RankFacts:
    cache_dtype: str
    encodings: dict[str, str]  # a digest for each layer
    heads: dict[str, int | None]  # the KV heads of each layer that this rank holds
    quantized_cache: bool
    generation: str | None  # the compute capability
    model_reads: Factors
    repeats_state_groups: bool  # Mamba2 has fewer groups than ranks


def gather(config: VllmConfig, caches: KVCacheConfig, reader: ConfigReader) -> RankFacts:
    for backend in get_current_attn_backends(config):
        if not backend.supports_kv_connector():  # vLLM does not ask those that a model picks itself
            raise Unsupported(f"The attention back end {backend.get_name()} does not support KV connectors.")
    specs = reader.layer_specs(caches)
    layers = config.compilation_config.static_forward_context
    names = {name: getattr(layers.get(name), "kv_cache_dtype", "auto") for name in specs}
    cache_dtype = config.cache_config.cache_dtype
    capability = current_platform.get_device_capability()
    return RankFacts(
        cache_dtype=cache_dtype,
        encodings={name: digest([names[name], _encoding(spec)]) for name, spec in specs.items()},
        heads={name: getattr(spec, "num_kv_heads", None) for name, spec in specs.items()},
        quantized_cache=not ({cache_dtype, *names.values()} <= {*_PLAIN_NAMES} and all(map(_is_plain, specs.values()))),
        generation=capability and capability.as_version_str(),
        model_reads=model_reads.of_loaded_code(config, _model_classes(config), reader.known),
        repeats_state_groups=any(_repeats_state_groups(layers.get(name)) for name in specs),
    )


def _repeats_state_groups(layer: Any) -> bool:
    """A Mamba2 mixer counts the groups that it has added for the ranks, and its norm those of the model."""
    return bool(getattr(getattr(layer, "norm", None), "n_groups", math.inf) < getattr(layer, "n_groups", 0))


def _encoding(spec: KVCacheSpec) -> list[Any]:
    return [type(spec).__name__, *(getattr(spec, field, None) for field in _ENCODING)]


def _is_plain(spec: KVCacheSpec) -> bool:
    return all(dtype in _PLAIN_TYPES for dtype in getattr(spec, "dtypes", None) or [getattr(spec, "dtype", None)])


def _model_classes(config: VllmConfig) -> list[type]:
    draft = config.speculative_config and config.speculative_config.draft_model_config
    models: list[ModelConfig] = [config.model_config, draft] if draft else [config.model_config]
    return [get_model_cls(model) for model in models]
