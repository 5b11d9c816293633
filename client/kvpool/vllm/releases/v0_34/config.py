"""How the configuration of vLLM 0.34 is read. A cache group has one spec, which may hold one for each layer."""

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec, UniformTypeKVCacheSpecs

from kvpool.engine.stand_down import Unsupported
from kvpool.vllm.adapter import refusals
from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.releases.v0_34.known import KNOWN


class Reader(ConfigReader):
    known = KNOWN

    def own_refusals(self, config: VllmConfig) -> refusals.Refusals:
        cure = "Remove disable_eagle_block_drop and disable_lookahead_block_hashes from --speculative-config."
        drafts = {} if config.num_hash_lookahead_tokens else drafts_past_the_hash(config, cure)
        specialized = specialized_decode(config, ("DeepseekV41", "MuseSpark"))
        return refusals.since_0_34(config) | specialized | drafts | loras_in_encoder(config)

    def layer_specs(self, caches: KVCacheConfig) -> dict[str, KVCacheSpec]:
        specs: dict[str, KVCacheSpec] = {}
        for group in caches.kv_cache_groups:
            spec = group.kv_cache_spec
            by_layer = spec.kv_cache_specs if isinstance(spec, UniformTypeKVCacheSpecs) else {}
            specs |= {name: by_layer.get(name, spec) for name in group.layer_names}
        # Once it has seen such a spec, the engine switches its own prefix cache off, but not a connector.
        if any(getattr(spec, "non_causal", False) for spec in specs.values()):
            raise Unsupported(refusals.NOT_CAUSAL)
        return specs


def drafts_past_the_hash(config: VllmConfig, cure: str) -> refusals.Refusals:
    """For an engine whose block hashes do not look ahead. Two requests could then save other bytes under one key."""
    drafts = config.speculative_config
    return {
        f"An EAGLE or MTP draft's block depends on the token after it, which this vLLM's hashes leave out. {cure}": (
            drafts is not None and drafts.method in ("eagle", "eagle3", "mtp")
        )
    }


def loras_in_encoder(config: VllmConfig) -> refusals.Refusals:
    """An adapter from a new path would get the old one's images, and save their blocks under its own content."""
    return {
        "This vLLM caches what a LoRA adapter makes of an image by the adapter's name alone. "
        "Remove --enable-tower-connector-lora, or use vLLM 0.35 or later.": (
            config.lora_config is not None and config.lora_config.enable_tower_connector_lora
        )
    }


def specialized_decode(config: VllmConfig, architectures: tuple[str, ...]) -> refusals.Refusals:
    """The specialized decode of these `architectures` raises as the model loads, if there is a connector."""
    extra = config.additional_config
    is_specialized = isinstance(extra, dict) and extra.get("decode_backend") == "latency_specialized"
    return {
        "vLLM allows no connector with this model's specialized decode. Remove decode_backend from "
        "--additional-config to use the pool.": (
            is_specialized and config.model_config.architecture.startswith(architectures)
        )
    }
