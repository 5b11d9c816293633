"""Runs in an engine's process, under the engine tests' harness."""

import time
import uuid
from typing import Any

from vllm import SamplingParams

from harness.engine import inside


def timed_request(prompt: list[int], count: int) -> tuple[float, float, int, list[int]]:
    """Return the fields of a `Timing`, once the request's blocks are saved and listed."""
    llm: Any = inside.llm
    engine, arrivals = llm.llm_engine, []
    sampling = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        for output in engine.step():
            arrivals.append((time.perf_counter(), output))
    inside.step_until(lambda: not any(inside.saving()))
    inside.settle()
    (first, _), (last, output) = arrivals[0], arrivals[-1]
    rate = (count - 1) / (last - first) if count > 1 else 0.0
    return (first - start) * 1e3, rate, output.num_cached_tokens, list(output.outputs[0].token_ids)
