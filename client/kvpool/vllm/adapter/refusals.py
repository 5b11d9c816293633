"""Set-ups that cannot use the pool, and that vLLM accepts while it builds its configuration.

They must be found then: once the engine has a connector, a refusal would end it. An adapter's `config` adds those
of its own releases.
"""

import runpy
import sys
from pathlib import Path

import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.platforms import current_platform

from kvpool.engine.stand_down import Unsupported
from kvpool.engine.weights import naming
from kvpool.vllm.adapter.weight_sources import weight_sources

Refusals = dict[str, bool]  # whether each applies, by its cause and cure

NOT_CAUSAL = "This model's blocks depend on more than the tokens before them, so they cannot be shared."

# vLLM switches its own prefix cache off for these, which a connector cannot tell from a user's choice.
_NOT_CAUSAL_MODELS = ("HrmTextForCausalLM", "UnlimitedOCRForCausalLM")
_OWN_WORKERS = ("auto", "vllm.v1.worker.gpu_worker.Worker", "vllm.v1.worker.cpu_worker.CPUWorker")
_SPLIT_LAYOUTS = ("LHBNC", "BHLNC")
# The architectures whose specialised decode allows a connector. The others' raises as the model loads.
_MONOKERNEL_WITH_CONNECTOR = ("Glm5Next", "KimiK3", "KimiLinear")


def check_engine(config: VllmConfig, of_release: Refusals) -> None:
    for in_all_releases in (_unshareable_blocks, _unsupported_ranks, _unseen_weight_changes, _refused_by_vllm_later):
        _raise_first(in_all_releases(config))
    _raise_first(of_release)
    model = config.model_config
    if (model.is_hybrid or model.is_attention_free) and not config.cache_config.enable_prefix_caching:
        raise Unsupported("A model with recurrent state needs the prefix cache. Set --enable-prefix-caching.")
    naming.check_named(weight_sources(config))


def _raise_first(refusals: Refusals) -> None:
    for reason, applies in refusals.items():
        if applies:
            raise Unsupported(reason)


def _unshareable_blocks(config: VllmConfig) -> Refusals:
    model, attention = config.model_config, config.attention_config
    return {
        "The model is not a decoder that generates text, so it has no KV cache to share.": (
            model.runner_type != "generate" or model.is_encoder_decoder or config.is_mm_encoder_only
        ),
        NOT_CAUSAL: model.architecture in _NOT_CAUSAL_MODELS or model.is_diffusion or attention.use_non_causal,
        "kvpool does not support HiSparse. Remove hisparse_config to use the pool.": (
            attention.hisparse_config is not None
        ),
        "VLLM_BATCH_INVARIANT promises outputs that do not depend on a cache. Unset it to use the pool.": (
            envs.VLLM_BATCH_INVARIANT
        ),
        "With --mm-processor-cache-gb 0 and no prefix cache, vLLM does not hash images and other media, so their "
        "blocks cannot be told apart. Set --enable-prefix-caching to use the pool.": _numbers_media(config),
    }


def _numbers_media(config: VllmConfig) -> bool:
    """With both caches off, vLLM names media by a count of requests, which starts at the same number in every pod."""
    model = config.model_config
    if model.multimodal_config is None or model.multimodal_config.mm_processor_cache_gb > 0:
        return False
    return bool(not config.cache_config.enable_prefix_caching and model.supports_multimodal_inputs)


def _unsupported_ranks(config: VllmConfig) -> Refusals:
    parallel = config.parallel_config
    return {
        f"kvpool copies from NVIDIA's GPUs and from CPUs, and this engine runs on {current_platform.device_name}.": (
            not (current_platform.is_cuda() or current_platform.is_cpu())
        ),
        "The engine's ranks may be in several pods, or not under vLLM's control. Use one pod and the executor mp.": (
            parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend not in ("uni", "mp")
        ),
        "kvpool does not support --prefill-context-parallel-size. Remove it to use the pool.": (
            parallel.prefill_context_parallel_size > 1
        ),
        "kvpool does not support --enable-elastic-ep. Remove it to use the pool.": parallel.enable_elastic_ep,
    }


def _unseen_weight_changes(config: VllmConfig) -> Refusals:
    parallel = config.parallel_config
    causes = {
        "--weight-transfer-config": config.weight_transfer_config is not None,
        "--worker-extension-cls": bool(parallel.worker_extension_cls),
        "--worker-cls": parallel.worker_cls not in _OWN_WORKERS,
    }
    return _changing_weights(causes)


def _changing_weights(causes: dict[str, bool]) -> Refusals:
    return {
        f"{cause} lets the weights change under their blocks. Remove it to use the pool.": applies
        for cause, applies in causes.items()
    }


def _refused_by_vllm_later(config: VllmConfig) -> Refusals:
    model, cache = config.model_config, config.cache_config
    layout = cache.kv_cache_layout or envs.VLLM_KV_CACHE_LAYOUT
    program = sys.modules["__main__"].__spec__
    return {
        "With a connector, --prefix-match-unit needs the prefix cache. Remove it, or set --enable-prefix-caching.": (
            cache.prefix_match_unit is not None and not cache.enable_prefix_caching
        ),
        f"A connector needs each page in one piece, unlike {layout}. Unset VLLM_KV_CACHE_LAYOUT to use the pool.": (
            layout in _SPLIT_LAYOUTS
        ),
        "vLLM refuses this connector for Step5 models.": model.hf_text_config.model_type.startswith("step5"),
        "`vllm snapshot` cannot save a process that is attached to a sidecar. Use `vllm serve` to use the pool.": (
            program is not None and program.name == "vllm.snapshot.server"
        ),
    }


def since_0_34(config: VllmConfig) -> Refusals:
    engram = config.engram_config
    return _changing_weights({"disk_offload in --engram-config": engram is not None and engram.disk_offload}) | {
        "--checkpoint-prepare-on-startup is for saving the process, which cannot be done while it is attached to a "
        "sidecar. Remove it to use the pool.": config.model_config.checkpoint_prepare_on_startup
    }


def since_0_35(config: VllmConfig) -> Refusals:
    model, engram, drafts = config.model_config, config.engram_config, config.speculative_config
    has_peers = engram is not None and engram.peer_group_size > 1
    return _changing_weights({"peer_group_size in --engram-config": has_peers}) | {
        "vLLM allows no connector with --monokernel for this model. Remove it to use the pool.": (
            config.kernel_config.monokernel and not model.architecture.startswith(_MONOKERNEL_WITH_CONNECTOR)
        ),
        "vLLM allows no connector where a pipeline stage needs the cache of an earlier one. "
        "Cut the stages elsewhere with VLLM_PP_LAYER_PARTITION, or use one stage.": _relays_cache(config),
        "vLLM refuses this connector with DFly drafts. Choose another method to use the pool.": (
            drafts is not None and drafts.method == "dfly"
        ),
    }


def _relays_cache(config: VllmConfig) -> bool:
    """Ask DeepSeek-V4.1's own rule whether its layers share a cache across a cut between pipeline stages."""
    stages, text = config.parallel_config.pipeline_parallel_size, config.model_config.hf_text_config
    if stages == 1 or not config.model_config.architecture.startswith("DeepseekV41"):
        return False
    # By its path, since importing its package would load the model's kernels into the API server.
    rules = runpy.run_path(str(Path(vllm.__file__).parent / "models/deepseek_v41/nvidia/pipeline.py"))
    layers = [get_pp_indices(text.num_hidden_layers, stage, stages) for stage in range(stages)]
    return any(cut.needs_relay for cut in rules["get_pipeline_boundaries"](text, layers))
