"""The settings that vLLM 0.35 has beside the shared ones."""

from kvpool.vllm.adapter.known.classified import SHARED

KNOWN = SHARED
