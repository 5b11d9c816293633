"""Find which of a layer's KV heads each rank holds.

vLLM derives that from the model-wide number of heads, for every layer. But a rank's tensor does not show whether its
one head is its own or a copy of its neighbour's, and a draft model's layers, or some of the target's, may have another
number. Too low a number makes ranks load each other's heads. Too high a one only stores some heads twice.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.canonical_mapping import derive_canonical_mappings
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalPageMapping


class Layer(NamedTuple):
    tensor: torch.Tensor
    kv_heads: int  # over all ranks
    mapping: CanonicalPageMapping | None  # from this rank's page to the page that has all of those heads


def map_layers(
    config: VllmConfig,
    cache_config: KVCacheConfig,
    tensors: dict[str, torch.Tensor],
    count_heads: Callable[[VllmConfig, str], int],
) -> dict[str, Layer]:
    heads = {name: count_heads(config, name) for name in tensors}
    mappings = {
        total: derive_canonical_mappings(_with_heads(config, total), cache_config, tensors)
        for total in set(heads.values())
    }
    return {name: Layer(tensors[name], total, mappings[total].get(name)) for name, total in heads.items()}


def is_marked_as_draft(config: VllmConfig, name: str) -> bool:
    return getattr(config.compilation_config.static_forward_context.get(name), "is_draft_layer", False)


def count(config: VllmConfig, name: str, *, is_draft: bool) -> int:
    """Return the layer's number of KV heads or, where the configuration does not say, the most that it can have."""
    model = config.speculative_config.draft_model_config if is_draft else config.model_config
    architecture = model.model_arch_config
    numbers = [int(part) for part in name.split(".") if part.isdigit()]
    # Draft layers may be numbered from 0, or after the target's.
    if not is_draft and len(numbers) == 1 and numbers[0] < len(architecture.per_layer_overrides or ()):
        architecture = architecture[numbers[0]]
    in_windows = getattr(model.hf_text_config, "swa_num_key_value_heads", None) or 0  # vLLM's count leaves these out
    return int(max(architecture.total_num_kv_heads, in_windows, 1))


def _with_heads(config: VllmConfig, total: int) -> SimpleNamespace:
    """Return what vLLM's derivation reads of `config`, for a model whose layers all have `total` heads."""
    model = SimpleNamespace(get_total_num_kv_heads=lambda: total)
    return SimpleNamespace(parallel_config=config.parallel_config, model_config=model)
