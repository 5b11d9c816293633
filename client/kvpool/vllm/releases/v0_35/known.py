"""The settings that vLLM 0.35 has beside the shared ones."""

from kvpool.vllm.adapter.known import HARMLESS, table
from kvpool.vllm.adapter.known.classified import SHARED, Classified

_VARIABLES = table(
    (HARMLESS, "Addresses the processes.", "VLLM_LOOPBACK_IP"),
    (HARMLESS, "Read only on ROCm, which is refused.", "HSA_TOOLS_LIB"),
)

KNOWN = SHARED.amended(Classified(variables=_VARIABLES))
