"""Runs in the storm's engines."""

import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_offload.base import make_offload_key
from vllm.v1.request import Request

from harness.engine import inside, tweaks
from kvpool.engine.scheduler.loras import Lora
from tests.engine import unguarded

_CLIPS_A_CHUNK = ("_reserve_prefill_lookahead", "_clip_prefill_chunk_end")  # up to vLLM 0.35, and from 0.36


def prepare(*, token_by_token, without=None):
    """Call this before the engine starts. `without` takes one of kvpool's guards out, to show that the storm tells."""
    tweaks.mend_loras()
    if token_by_token:
        (clip,) = filter(vars(Scheduler).__contains__, _CLIPS_A_CHUNK)
        setattr(Scheduler, clip, lambda self, request, computed, count: min(count, 1))
        Scheduler.schedule = _with_first_tokens_last(Scheduler.schedule)
        LogitsProcessor._apply_head = _head_in_float32
    if without:
        unguarded.take_out(without)


def _with_first_tokens_last(schedule):
    """GDN gives a prompt's first token to its prefill kernel, and with it every request behind it in the batch."""

    def schedule_and_sort(scheduler, *args, **named):
        step = schedule(scheduler, *args, **named)
        order = sorted(step.num_scheduled_tokens, key=lambda name: scheduler.requests[name].num_computed_tokens == 1)
        step.num_scheduled_tokens = {name: step.num_scheduled_tokens[name] for name in order}
        return step

    return schedule_and_sort


def _head_in_float32(processor, head, hidden, bias):
    """In bfloat16 the size of a batch can change a logit by its last bit, which is 0.03."""
    if not hasattr(head, "exact_weight"):
        head.exact_weight = head.weight.float()
    return torch.nn.functional.linear(hidden.float(), head.exact_weight)


def answer_all(questions, lora):
    """Return the greedy tokens after each (prompt, length), and at each position the best two log-probabilities."""
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 2, "detokenize": False}
    outputs = inside.llm.generate(
        [{"prompt_token_ids": prompt} for prompt, _ in questions],
        [SamplingParams(max_tokens=length, **greedy) for _, length in questions],
        lora_request=lora and LoRARequest(**lora),
        use_tqdm=False,
    )
    return [
        (list(answer.token_ids), [{token: each.logprob for token, each in best.items()} for best in answer.logprobs])
        for output in outputs
        for answer in output.outputs
    ]


def pool_keys(texts, lora):
    """Return the pool's key of each full block of each text, in every cache group. The adapter must be loaded."""
    scheduler, connector, named = inside.core().scheduler, inside.connector(), lora and LoRARequest(**lora)
    use = named and connector._loras.loras.admit(Lora(named.lora_int_id, named.lora_name, named.lora_path))
    maker = connector._manager.pool.for_lora(use and use.blocks).maker
    hasher = get_request_block_hasher(scheduler.block_size, sha256)
    groups = range(len(scheduler.kv_cache_config.kv_cache_groups))

    def keys_of(text):
        hashes = Request(
            "", text, SamplingParams(max_tokens=1), None, lora_request=named, block_hasher=hasher
        ).block_hashes
        keys = maker.derive_each([make_offload_key(each, group) for each in hashes for group in groups])
        return {key.tobytes() for key in keys}

    return [keys_of(text) for text in texts]
