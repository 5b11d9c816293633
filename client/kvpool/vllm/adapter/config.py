"""How a release's configuration and cache specs are read. An adapter overrides what differs in its releases."""

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from kvpool.vllm.adapter import kv_heads, refusals
from kvpool.vllm.adapter.factors import Factors
from kvpool.vllm.adapter.known.classified import Classified


class ConfigReader:
    known: Classified
    # The fields of SpeculativeConfig that `known` says the part `drafts` covers by value.
    draft_fields: tuple[str, ...] = (
        "custom_method",
        "draft_decode_context_parallel_size",
        "index_share_for_mtp_iteration",
        "kv_cache_dtype",
        "quantization",
        "speculator_options",
    )

    def check_engine(self, config: VllmConfig) -> None:
        """Raise `Unsupported` if this engine cannot use the pool."""
        refusals.check_engine(config, self.own_refusals(config))

    def own_refusals(self, config: VllmConfig) -> refusals.Refusals:
        """Return those that not all releases have."""
        return refusals.since_0_34(config) | refusals.since_0_35(config)

    def keep_routes_closed(self, connector_name: str) -> None:
        """Undo what the API server would allow its clients only because the engine has this connector."""

    def derived_factors(self, config: VllmConfig) -> Factors:
        """Return what counts in the part `settings`, but is no field."""
        return {}

    def count_kv_heads(self, config: VllmConfig, layer: str) -> int:
        return kv_heads.count(config, layer, is_draft=kv_heads.is_marked_as_draft(config, layer))

    def layer_specs(self, caches: KVCacheConfig) -> dict[str, KVCacheSpec]:
        """Return each layer's spec. May raise `Unsupported`."""
        return {name: spec for group in caches.kv_cache_groups for name, spec in group.kv_cache_specs.items()}
