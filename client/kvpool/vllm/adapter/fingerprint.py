"""Name whatever can change a block's bytes, so that engines share only when they may.

None of vLLM's own hashes does this: they cover the model's path and the batch size, but not the weights.
The fingerprint fails closed: a setting stays out of it only if `known` gives a reason.
"""

import os
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import vllm
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed

from kvpool.engine.digests import digest, digest_file
from kvpool.engine.scheduler.origin import origin_name
from kvpool.engine.scheduler.view import CacheGroup, CacheView
from kvpool.engine.weights import naming
from kvpool.protocol.messages import Identity
from kvpool.vllm.adapter import factors
from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.adapter.pages import RankReport, slot_bytes
from kvpool.vllm.adapter.rank_facts import RankFacts
from kvpool.vllm.adapter.weight_sources import weight_sources
from kvpool.vllm.settings import ConnectorSettings

# Raise it when a slot's bytes are laid out otherwise, or when blocks that earlier releases saved cannot be trusted.
FORMAT = 2

Part = tuple[str, Any]  # a short text to show, and the facts behind it, of which only a digest is shown

_NOT_THE_MODEL = ("_name_or_path", "dtype", "transformers_version")
_LLAMA4_TUNES_ABOVE = 32768
_NAMES_SHOWN = 6


def snapshot(config: VllmConfig, reader: ConfigReader) -> dict[str, Any]:
    """Take this before the model is loaded, if possible. Loading edits its configuration, in some processes only.

    It travels in the configuration, which vLLM may log, so it has no setting's value.
    """
    quantized = _has_quantized_weights(config)
    variables = factors.of_variables(os.environ, envs.environment_variables, reader.known, quantized=quantized)
    return {
        "files": naming.stamp(weight_sources(config)),
        "model": digest(_model_facts(config.model_config)),
        "drafts": _drafts(config, reader.draft_fields),
        "settings": _named(
            factors.of_fields(config, reader.known, quantized=quantized) | reader.derived_factors(config)
        ),
        "environment": _named(variables | _other_plugins()),
    }


def identify(
    config: VllmConfig,
    view: CacheView,
    ranks: Sequence[RankReport],
    settings: ConnectorSettings,
    earlier: Mapping[str, Any],
) -> Identity:
    """`earlier` is a snapshot. May take minutes."""
    model, cache = config.model_config, config.cache_config
    facts = [rank.facts for rank in ranks if rank.facts]
    portable = all(part.portable for rank in ranks for part in rank.slot_parts)
    groups = [(group.number, group.block_tokens, _window_blocks(group)) for group in view.groups]
    pages = [[part.description for part in rank.slot_parts] for rank in (ranks[:1] if portable else ranks)]
    backends = sorted({backend for rank in ranks for backend in rank.backends})
    by_rank = None if portable else [[each.heads for each in facts], os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT")]
    cache_dtypes = " and ".join(sorted({each.cache_dtype for each in facts}))
    names = naming.identify(
        weight_sources(config),
        socket_path=settings.socket,
        earlier_stamp=earlier["files"],
        stamped_before_loading=not settings.by_hand,
    )
    parts: dict[str, Part] = {
        "weights": ("", names),
        "model": (model.hf_config.model_type, earlier["model"]),
        "modelReads": _named({name: value for each in facts for name, value in each.model_reads.items()}),
        "dtype": (
            f"{model.dtype}, cache {cache_dtypes}".removeprefix("torch."),
            {item for each in facts for item in each.encodings.items()},
        ),
        "layout": (
            f"{config.device_config.device_type} {cache.kv_cache_layout}, block {groups[0][1]}",
            [groups, pages, backends, by_rank],
        ),
        "gpu": (_generations(config, facts), None),
        "shards": ("any" if portable else _shards(config), None),
        "drafts": earlier["drafts"],
        "settings": earlier["settings"],
        "environment": earlier["environment"],
        "hashing": (_hashing(config, view), None),
        "salt": ("", settings.salt) if settings.salt else ("none", None),
        "versions": (f"vLLM {vllm.__version__}, format {FORMAT}", None),
    }
    shown = {name: text if more is None else f"{text} #{digest(more)[:8]}" for name, (text, more) in parts.items()}
    shown = {name: text.strip() for name, text in shown.items()}
    # NIXL cuts such states wrongly between unequal tensor parallel sizes, so what it pulls then is no model's.
    cut = parts["shards"] if any(each.repeats_state_groups for each in facts) else None
    model_digest = digest([names[0], earlier["model"], settings.salt, cut])[:32]  # often only decode has a draft model
    origin = origin_name(model_digest, vllm.__version__)
    return Identity(digest(parts)[:32], slot_bytes(ranks), settings.role, shown, origin)


def _window_blocks(group: CacheGroup) -> int | None:
    return None if group.blocks_to_load is None else group.blocks_to_load(group.block_tokens)


def _named(found: factors.Factors) -> Part:
    """Show which settings count, so that a mismatch names its cause, and one digest of all their values."""
    if not found:
        return "none", None
    names = sorted(found)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more, digest(found)


def _model_facts(model: ModelConfig) -> list[Any]:
    shapes, multimodal = model.model_arch_config, model.multimodal_config
    scales = multimodal and multimodal.mm_encoder_fp8_scale_path
    return [
        _without_origin(model.hf_config.to_dict()),
        [shapes.total_num_kv_heads, shapes.per_layer_overrides],
        [model.quantization, model.quantization_config, model.model_impl, model.model_class_overrides],
        [model.code_revision, model.disable_sliding_window, _effects_of_length(model)],
        scales and digest_file(Path(scales)),
        # Its code then computes the blocks, or prepares the media.
        metadata.version("transformers") if multimodal or model.using_transformers_backend() else None,
    ]


def _effects_of_length(model: ModelConfig) -> dict[str, Any]:
    """Return what the model decides by the engine's longest request, so that lengths with one effect still share."""
    text, length = model.hf_text_config, model.max_model_len
    rope = getattr(text, "rope_parameters", None) or {}
    effects: dict[str, Any] = {}
    if "longrope" in repr(rope):
        trained = rope.get("original_max_position_embeddings") or getattr(text, "original_max_position_embeddings", 0)
        effects["long factors"] = length > (trained or 0)
    if "dynamic" in repr(rope) and model.using_transformers_backend():
        effects["rescales"] = length > getattr(text, "max_position_embeddings", 0)
    if hasattr(text, "attn_temperature_tuning"):  # Llama 4 overwrites it as it loads
        generation = model.try_get_generation_config() | model.override_generation_config
        effects["tunes"] = generation.get("attn_temperature_tuning", length > _LLAMA4_TUNES_ABOVE)
    if effects and model.original_max_model_len == -1:  # fitted to the memory, after the model has read it
        effects["fitted"] = True
    return effects


def _without_origin(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ignored = _NOT_THE_MODEL if "model_type" in value else ()
    return {str(key): _without_origin(inner) for key, inner in value.items() if key not in ignored}


def _other_plugins() -> factors.Factors:
    """A plugin can change anything in vLLM."""
    allowed = envs.VLLM_PLUGINS
    return {
        f"plugin {point.name}": digest([point.value, point.dist.version])
        for group in ("vllm.general_plugins", "vllm.platform_plugins")
        for point in metadata.entry_points(group=group)
        if point.dist and point.dist.name not in ("kvpool", "vllm") and (allowed is None or point.name in allowed)
    }


def _has_quantized_weights(config: VllmConfig) -> bool:
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return any(model.quantization or model.quantization_config for model in (config.model_config, draft) if model)


def _generations(config: VllmConfig, facts: Sequence[RankFacts]) -> str:
    """Plain floats are the same on every GPU. Quantized ones are encoded, or computed, as each generation can."""
    generations = sorted({each.generation for each in facts if each.generation})
    if generations and (_has_quantized_weights(config) or any(each.quantized_cache for each in facts)):
        return f"compute capability {' and '.join(generations)}"
    return "any"


def _shards(config: VllmConfig) -> str:
    parallel = config.parallel_config
    text = f"tensor {parallel.tensor_parallel_size}, pipeline {parallel.pipeline_parallel_size}"
    if parallel.decode_context_parallel_size > 1:
        text += f", context {parallel.decode_context_parallel_size} by {parallel.cp_kv_cache_interleave_size}"
    return text


def _drafts(config: VllmConfig, fields: Sequence[str]) -> Part:
    drafts = config.speculative_config
    if drafts is None or drafts.draft_model_config in (None, config.model_config):  # as for n-grams: no layers
        return "none", None
    sharded_alike = drafts.draft_tensor_parallel_size in (None, config.parallel_config.tensor_parallel_size)
    options = [getattr(drafts, name) for name in fields]
    return drafts.method, digest([_model_facts(drafts.draft_model_config), options, sharded_alike])


def _hashing(config: VllmConfig, view: CacheView) -> str:
    algorithm = config.cache_config.prefix_caching_hash_algo
    function = get_hash_fn_by_name(algorithm)
    seed = resolve_none_hash_seed(function)
    if seed != resolve_none_hash_seed(function):
        seed = f"random {seed[:8]}"  # stands for the one that vLLM draws: such an engine shares with no other
    elif "PYTHONHASHSEED" not in os.environ:
        seed = "unset"
    text = f"{algorithm}, PYTHONHASHSEED {seed}"
    if view.hash_tokens != view.groups[0].block_tokens or view.hash_lookahead_tokens:
        text += f", unit {view.hash_tokens}+{view.hash_lookahead_tokens}"
    return text
