"""The settings that vLLM 0.35 has beside the shared ones."""

from kvpool.vllm.adapter.known import HARMLESS, table
from kvpool.vllm.adapter.known.classified import SHARED, Classified

KNOWN = SHARED.amended(Classified(variables=table((HARMLESS, "Addresses the processes.", "VLLM_LOOPBACK_IP"))))
