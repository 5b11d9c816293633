"""Name everything that changes a block's bytes, and nothing else, so that engines share exactly when they may.

None of vLLM's own hashes does this: they cover the model's path and the batch size, but not the weights.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed
from vllm.v1.kv_offload.config import OffloadingConfig

from kvpool._wire import Identity
from kvpool.vllm import weights
from kvpool.vllm.pages import RankReport, slot_bytes
from kvpool.vllm.settings import Settings

FORMAT = 1  # of a slot's bytes, as `pages` lays them out

_NOT_THE_MODEL = ("_name_or_path", "dtype", "transformers_version")
_CACHE_FIELDS = ("kv_cache_dtype_skip_layers", "mamba_cache_dtype", "mamba_ssm_cache_dtype", "swa_bounded_replay")
_MULTIMODAL_FIELDS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)


def snapshot(config: VllmConfig) -> dict[str, str]:
    """Take this before the model is loaded, if possible. Loading edits its configuration, in some processes only."""
    return {"files": weights.stamp(config), "model": _digest(_model_facts(config.model_config))}


def identify(
    config: VllmConfig,
    offloading: OffloadingConfig,
    ranks: Sequence[RankReport],
    settings: Settings,
    earlier: Mapping[str, str],
) -> Identity:
    """`earlier` is a snapshot. Each part has a short value to show, and the facts behind it. May take minutes."""
    model, cache = config.model_config, config.cache_config
    portable = all(share.portable for rank in ranks for share in rank.shares)
    groups = [(g.group_id, g.tokens_per_block, g.sliding_window_size_in_chunks) for g in offloading.groups]
    pages = [[share.description for share in rank.shares] for rank in (ranks[:1] if portable else ranks)]
    backends = sorted({backend for rank in ranks for backend in rank.backends})
    parts: dict[str, tuple[str, Any]] = {
        "weights": ("", weights.identify(config, stamp_before_loading=earlier["files"])),
        "model": (model.hf_config.model_type, earlier["model"]),
        "dtype": (f"{model.dtype}, cache {cache.cache_dtype}".removeprefix("torch."), _cache_facts(config)),
        "layout": (
            f"{config.device_config.device_type} {cache.kv_cache_layout}, block {groups[0][1]}",
            [groups, pages, backends, os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT") if not portable else None],
        ),
        "shards": ("any" if portable else _shards(config), None),
        "drafts": _drafts(config),
        "hashing": (_hashing(config, offloading), None),
        "salt": ("", settings.salt) if settings.salt else ("none", None),
        "versions": (f"vLLM {vllm.__version__}, format {FORMAT}", None),
    }
    shown = {name: text if facts is None else f"{text} #{_digest(facts)[:8]}" for name, (text, facts) in parts.items()}
    return Identity(_digest(parts)[:32], slot_bytes(ranks), settings.role, {k: v.strip() for k, v in shown.items()})


def _model_facts(model: ModelConfig) -> list[Any]:
    text = model.hf_text_config
    rope = getattr(text, "rope_parameters", None) or {}
    original_length = rope.get("original_max_position_embeddings") or getattr(
        text, "original_max_position_embeddings", None
    )
    # LongRoPE picks its factors by the engine's longest request. No other model's blocks depend on that.
    long_factors = "longrope" in repr(rope) and model.max_model_len > (original_length or 0)
    return [
        _without_origin(model.hf_config.to_dict()),
        [model.quantization, model.quantization_config, model.model_impl, model.model_class_overrides],
        [model.code_revision, model.disable_sliding_window, long_factors],
        model.multimodal_config and [getattr(model.multimodal_config, name) for name in _MULTIMODAL_FIELDS],
    ]


def _without_origin(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ignored = _NOT_THE_MODEL if "model_type" in value else ()
    return {str(key): _without_origin(inner) for key, inner in value.items() if key not in ignored}


def _cache_facts(config: VllmConfig) -> list[Any]:
    return [config.attention_config.indexer_kv_dtype, *(getattr(config.cache_config, name) for name in _CACHE_FIELDS)]


def _shards(config: VllmConfig) -> str:
    parallel = config.parallel_config
    text = f"tensor {parallel.tensor_parallel_size}, pipeline {parallel.pipeline_parallel_size}"
    if parallel.decode_context_parallel_size > 1:
        text += f", context {parallel.decode_context_parallel_size} by {parallel.cp_kv_cache_interleave_size}"
    return text


def _drafts(config: VllmConfig) -> tuple[str, Any]:
    drafts = config.speculative_config
    if drafts is None or drafts.draft_model_config in (None, config.model_config):  # as for n-grams: no layers
        return "none", None
    return drafts.method, [_model_facts(drafts.draft_model_config), drafts.kv_cache_dtype]


def _hashing(config: VllmConfig, offloading: OffloadingConfig) -> str:
    algorithm = config.cache_config.prefix_caching_hash_algo
    function = get_hash_fn_by_name(algorithm)
    seed = resolve_none_hash_seed(function)
    if seed != resolve_none_hash_seed(function):
        seed = f"random {seed[:8]}"  # stands for the one that vLLM draws: such an engine shares with no other
    elif "PYTHONHASHSEED" not in os.environ:
        seed = "unset"
    text = f"{algorithm}, PYTHONHASHSEED {seed}"
    if offloading.cache.tokens_per_hash != offloading.groups[0].tokens_per_block or config.num_hash_lookahead_tokens:
        text += f", unit {offloading.cache.tokens_per_hash}+{config.num_hash_lookahead_tokens}"
    return text


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)
