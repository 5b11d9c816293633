"""Set-ups that cannot use the pool, and that vLLM accepts while it builds its configuration.

They must be found then: once the engine has a connector, a refusal would end it.
"""

from vllm import envs
from vllm.config import VllmConfig

from kvpool.vllm import checkpoints, weights
from kvpool.vllm.plugin import Unsupported
from kvpool.vllm.settings import Settings

# vLLM switches its own prefix cache off for these, which a connector cannot tell from a user's choice.
_NOT_CAUSAL = ("HrmTextForCausalLM", "UnlimitedOCRForCausalLM")


def check_engine(config: VllmConfig, settings: Settings) -> None:
    model, parallel, drafts = config.model_config, config.parallel_config, config.speculative_config
    device = config.device_config.device_type
    refusals = {
        "The model is not a decoder that generates text, so it has no KV cache to share.": (
            model.runner_type != "generate" or model.is_encoder_decoder or config.is_mm_encoder_only
        ),
        "This model's blocks depend on more than the tokens before them, so they cannot be shared.": (
            model.architecture in _NOT_CAUSAL or model.is_diffusion
        ),
        f"kvpool copies from CUDA devices and CPUs, and this engine runs on {device}.": device not in ("cuda", "cpu"),
        "The engine's ranks may be in several pods, or not under vLLM's control. Use one pod and the executor mp.": (
            parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend not in ("uni", "mp")
        ),
        "kvpool does not support --prefill-context-parallel-size. Remove it to use the pool.": (
            parallel.prefill_context_parallel_size > 1
        ),
        "kvpool does not support --enable-elastic-ep. Remove it to use the pool.": parallel.enable_elastic_ep,
        "kvpool does not support HiSparse. Remove hisparse_config to use the pool.": (
            config.attention_config.hisparse_config is not None
        ),
        "--weight-transfer-config lets the weights change under their blocks. Remove it to use the pool.": (
            config.weight_transfer_config is not None
        ),
        "--enable-sleep-mode lets the weights change under their blocks. Remove it to use the pool.": (
            model.enable_sleep_mode
        ),
        "VLLM_BATCH_INVARIANT promises outputs that do not depend on a cache. Unset it to use the pool.": (
            envs.VLLM_BATCH_INVARIANT
        ),
        "With a connector, --prefix-match-unit needs the prefix cache. Remove it, or set --enable-prefix-caching.": (
            config.cache_config.prefix_match_unit is not None and not config.cache_config.enable_prefix_caching
        ),
        "vLLM refuses this connector for Step5 models.": model.hf_text_config.model_type.startswith("step5"),
        "vLLM refuses this connector with DFly drafts. Choose another method to use the pool.": (
            drafts is not None and drafts.method == "dfly"
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise Unsupported(reason)
    checkpoints.check_engine(config)
    weights.check_named(config, settings.salt)
