"""How the settings of vLLM 0.34 differ from those of 0.35."""

from kvpool.vllm.adapter.known import HARMLESS, table
from kvpool.vllm.adapter.known.classified import Classified
from kvpool.vllm.releases.v0_35 import known as newer

KNOWN = newer.KNOWN.amended(
    Classified(calls=table((HARMLESS, "Only reads.", "get_kv_cache_spec get_simple_cpu_offload_num_cpu_blocks")))
)
