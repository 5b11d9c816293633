"""The settings that vLLM 0.36 has beside the shared ones."""

from kvpool.vllm.adapter.known import HARMLESS, table
from kvpool.vllm.adapter.known.classified import SHARED, Classified

KNOWN = SHARED.amended(
    Classified(
        fields={
            "KernelConfig": table((HARMLESS, "Read only on ROCm, which is refused.", "amd_kernels")),
            "KVEventsConfig": table((HARMLESS, "Only observes.", "_frontend_endpoint")),
        },
        calls=table((HARMLESS, "Only reads.", "flush_aux_output")),
    )
)
