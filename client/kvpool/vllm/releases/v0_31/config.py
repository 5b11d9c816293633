"""How the configuration of vLLM 0.31 to 0.33 is read. They have two model runners, V1 and V2."""

import torch
import vllm
from vllm.config import VllmConfig

from kvpool.vllm.adapter import kv_heads
from kvpool.vllm.adapter.factors import Factors
from kvpool.vllm.adapter.refusals import Refusals
from kvpool.vllm.releases.v0_31.known import KNOWN
from kvpool.vllm.releases.v0_34 import config as newer

_RELEASE = ".".join(vllm.__version__.split(".")[:2])


class Reader(newer.Reader):
    known = KNOWN[_RELEASE]
    draft_fields = ("index_share_for_mtp_iteration", "kv_cache_dtype", "quantization")

    def own_refusals(self, config: VllmConfig) -> Refusals:
        drafts = newer.drafts_past_the_hash(config, "Use vLLM 0.34 or later, or another method.")
        in_all = drafts | newer.loras_in_encoder(config)
        if _RELEASE == "0.33":
            return in_all | newer.specialized_decode(config, ("DeepseekV41",))
        model = config.model_config
        return in_all | {
            "This vLLM ends the engine if it lacks the routed experts of blocks from the pool. "
            "Remove --enable-return-routed-experts, or use vLLM 0.33 or later.": (
                config.aux_output_config.enable_return_routed_experts
            ),
            "kvpool saves recurrent states only as the mode align keeps them. Set --mamba-cache-mode align.": (
                (model.is_hybrid or model.is_attention_free) and config.cache_config.mamba_cache_mode == "all"
            ),
            "On a CPU this vLLM applies a LoRA adapter to requests that have none, which would spread to all pods. "
            "Remove --enable-lora, or use vLLM 0.33 or later.": (
                config.lora_config is not None and config.device_config.device_type == "cpu" and _cpu_loras_leak()
            ),
        }

    def derived_factors(self, config: VllmConfig) -> Factors:
        """Each runner has its own code for draft models and recurrent states, and nobody has compared their bytes."""
        return {} if config.use_v2_model_runner else {"model runner": "V1"}

    def count_kv_heads(self, config: VllmConfig, layer: str) -> int:
        """V1 may leave a draft model's layers unmarked, so any layer may have the draft's number of heads."""
        heads, drafts = super().count_kv_heads(config, layer), config.speculative_config
        if config.use_v2_model_runner or drafts is None or drafts.draft_model_config is None:
            return heads
        return max(heads, kv_heads.count(config, layer, is_draft=True))


def _cpu_loras_leak() -> bool:
    """A token with no adapter has the index -1, which the operator takes for the last adapter, unless mended."""
    from vllm.lora.ops.torch_ops import lora_ops

    output = torch.zeros(1, 1)
    lora_ops.bgmv_shrink(torch.ones(1, 1), torch.ones(1, 1, 1), output, torch.tensor([-1]))
    return bool(output.any())
