"""Runs under the rig: builds what vLLM's ranks would report to its scheduler, in the way of each release."""

import torch
from vllm import __version_tuple__
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.outputs import ModelRunnerOutput

from kvpool.vllm.releases.v0_31.worker import JobReports

MINOR = __version_tuple__[1]


def schedule_as_for_a_gpu():
    """Otherwise vLLM refuses overlap and drafts on this machine."""
    type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
    if MINOR >= 34:
        type(current_platform).uses_standalone_cpu_model_runner = classmethod(lambda cls: False)
        VllmConfig._validate_model_runner = lambda self: None
    else:
        VllmConfig.use_v2_model_runner = True
        VllmConfig._validate_v2_model_runner = lambda self: None


def allow_states(config):
    """Do what loading a hybrid model does to the configuration."""
    if MINOR < 35:
        config.cache_config.mamba_cache_mode = "align"


def cache_config(groups, *, blocks, drafts, retention, kernel_checkpoints=False):
    """`groups` maps "attention", "window" or any other name, which is a recurrent group, to its block size.

    With `kernel_checkpoints`, which is for 0.34 and older, a prefill does not stop where it keeps its last state.
    """
    if MINOR >= 35:
        layers = [caches.KVCacheGroup.from_layers({name: _layer(name, size, drafts)}) for name, size in groups.items()]
    else:
        specs = {name: _spec(name, size, drafts, kernel_checkpoints) for name, size in groups.items()}
        layers = [caches.KVCacheGroupSpec([name], spec) for name, spec in specs.items()]
    config = caches.KVCacheConfig(blocks, [], layers, prefix_cache_retention_interval=retention)
    if MINOR >= 36:
        config.global_kv_cache_groups = tuple(layers)
        config.pipeline_stages = (caches.KVCacheStage(bytes_per_block=1, layers=frozenset(groups)),)
        config.needs_kv_cache_zeroing = config.has_mamba_layers
    return config


def job_reports():
    return OffloadingWorkerMetadata() if MINOR >= 34 else JobReports()


def step_output(names, **fields):
    if MINOR < 34:
        fields["req_id_to_index"] = {name: at for at, name in enumerate(names)}
    return ModelRunnerOutput(req_ids=names, **fields)


def _spec(name, size, drafts, kernel_checkpoints):
    attention = {"block_size": size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if name == "attention":
        return caches.FullAttentionSpec(**attention)
    if name == "window":
        return caches.SlidingWindowSpec(**attention, sliding_window=2 * size)
    state = {"block_size": size, "shapes": ((1, 1),), "dtypes": (torch.float32,)}
    if kernel_checkpoints:
        state |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    return caches.MambaSpec(**state, mamba_cache_mode="align", num_speculative_blocks=drafts)


def _layer(name, size, drafts):
    attention = caches.AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if name == "attention":
        return FullAttentionManager.layer_config(attention)
    if name == "window":
        return SlidingWindowManager.layer_config(attention, sliding_window=2 * size)
    state = caches.MambaSpec(block_size=size, shapes=((1, 1),), dtypes=(torch.float32,))
    return MambaManager.layer_config(state, enable_prefix_caching=True, num_speculative_blocks=drafts)
