"""How the settings of vLLM 0.31 to 0.33 differ from those of 0.34."""

from kvpool.vllm.adapter.known import HARMLESS, table
from kvpool.vllm.adapter.known.classified import Classified
from kvpool.vllm.releases.v0_34 import known as newer

KNOWN = newer.KNOWN.amended(Classified(calls=table((HARMLESS, "Only reads.", "get_cache_block_size_bytes"))))
