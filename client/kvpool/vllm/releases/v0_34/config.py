"""How the configuration of vLLM 0.34 is read. A cache group has one spec, which may hold one for each layer."""

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec, UniformTypeKVCacheSpecs

from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.adapter.refusals import Refusals
from kvpool.vllm.releases.v0_34.known import KNOWN


class Reader(ConfigReader):
    known = KNOWN

    def own_refusals(self, config: VllmConfig) -> Refusals:
        return {}

    def layer_specs(self, caches: KVCacheConfig) -> dict[str, KVCacheSpec]:
        specs = {}
        for group in caches.kv_cache_groups:
            spec = group.kv_cache_spec
            by_layer = spec.kv_cache_specs if isinstance(spec, UniformTypeKVCacheSpecs) else {}
            specs |= {name: by_layer.get(name, spec) for name in group.layer_names}
        return specs
