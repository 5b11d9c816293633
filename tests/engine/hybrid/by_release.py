"""Runs under the rig: builds what vLLM's ranks would report to its scheduler, in the way of each release."""

import torch
from vllm import __version_tuple__
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager

MINOR = __version_tuple__[1]


def cache_config(groups, *, blocks, drafts, retention):
    """`groups` maps "attention", "window" or any other name, which is a recurrent group, to its block size."""
    layers = [caches.KVCacheGroup.from_layers({name: _layer(name, size, drafts)}) for name, size in groups.items()]
    config = caches.KVCacheConfig(blocks, [], layers, prefix_cache_retention_interval=retention)
    if MINOR >= 36:
        config.global_kv_cache_groups = tuple(layers)
        config.pipeline_stages = (caches.KVCacheStage(bytes_per_block=1, layers=frozenset(groups)),)
        config.needs_kv_cache_zeroing = config.has_mamba_layers
    return config


def _layer(name, size, drafts):
    attention = caches.AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if name == "attention":
        return FullAttentionManager.layer_config(attention)
    if name == "window":
        return SlidingWindowManager.layer_config(attention, sliding_window=2 * size)
    state = caches.MambaSpec(block_size=size, shapes=((1, 1),), dtypes=(torch.float32,))
    return MambaManager.layer_config(state, enable_prefix_caching=True, num_speculative_blocks=drafts)
