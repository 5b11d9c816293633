"""What is played: requests as chains of numbered blocks, each with the times at which it meets the pool.

Those times do not depend on what hits, so every policy and size gets the very same requests in the same order.
"""

import hashlib
import heapq
import random
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvpool.protocol.keys import Indices

ENGINE_BLOCK_TOKENS = 16  # vLLM's default
NO_BLOCKS: Indices = np.empty(0, np.intp)

# The run of PegaFlow's pull request 404, in blocks of 128 tokens.
_BLOCK_TOKENS = 128
_TURNS = 8
_NEW_BLOCKS = 8192 // _BLOCK_TOKENS
_ANSWER_BLOCKS = 128 // _BLOCK_TOKENS
_MEAN_LATENCY_MS = 26_000
_LOOKUP_BEFORE_END_MS = 2_600
_SAVE_BEFORE_END_MS = 1_000
_PUBLISHED_TOKENS = 4 * 172_000 * ENGINE_BLOCK_TOKENS
_DEEPSEEK_V2_LITE_BYTES_PER_TOKEN = 27 * (512 + 64) * 2  # layers, latent and rotary widths, bfloat16


class WorkloadRequest(NamedTuple):
    lookup_ms: int
    save_ms: int
    prompt: Indices  # at least one block, head first
    answer: Indices = NO_BLOCKS


@dataclass(frozen=True)
class Workload:
    name: str
    requests: list[WorkloadRequest]  # in the order in which the router sees them
    block_count: int  # blocks are numbered below this
    block_tokens: int
    counted_tokens: int  # results are given in blocks of this size, which divides `block_tokens`
    default_sizes: tuple[int, ...]
    bytes_per_token: int | None = None
    notes: tuple[str, ...] = ()  # sentences on how a trace was read

    @cached_property
    def sha256(self) -> str:
        """Names the requests, however the file that they came from was saved."""
        digest = hashlib.sha256()
        for lookup_ms, save_ms, prompt, answer in self.requests:
            head = [lookup_ms, save_ms, len(prompt), len(answer)]
            digest.update(np.concatenate([head, prompt, answer], dtype="<i8").tobytes())
        return digest.hexdigest()

    @cached_property
    def last_lookup_ms(self) -> int:
        return max(request.lookup_ms for request in self.requests)

    @cached_property
    def prompt_blocks(self) -> int:
        return sum(len(request.prompt) for request in self.requests)

    @cached_property
    def best_hit_rate(self) -> float:
        """What unlimited memory would give: a block is a hit from the moment of its first save."""
        first_saved = np.full(self.block_count, np.iinfo(np.int64).max)
        for request in sorted(self.requests, key=lambda request: -request.save_ms):
            first_saved[request.prompt] = request.save_ms
        hits = sum(np.count_nonzero(first_saved[request.prompt] < request.lookup_ms) for request in self.requests)
        return int(hits) / self.prompt_blocks


def multi_turn() -> Workload:
    return chats("multi-turn", conversations=512, clients=32, sizes=(_PUBLISHED_TOKENS,))


def demo() -> Workload:
    """A quarter of the clients, with a quarter of the published memory and with far too little."""
    return chats("demo", conversations=32, clients=8, sizes=(512_000, _PUBLISHED_TOKENS // 4))


def chats(name: str, *, conversations: int, clients: int, sizes: tuple[int, ...]) -> Workload:
    """Each client plays one conversation at a time, and sends its next request when the last one ends.

    Latencies vary by half either way. Without that, round-robin would pin each conversation to one pair of nodes.
    """
    jitter = random.Random(0)
    requests: list[WorkloadRequest] = []
    started, block_count = min(clients, conversations), 0
    waiting = [(0, client, 0, NO_BLOCKS) for client in range(started)]
    while waiting:
        issued_ms, client, turn, history = heapq.heappop(waiting)
        # The last answer comes back as text inside the prompt, so the blocks that were generated never match.
        added = _NEW_BLOCKS + (_ANSWER_BLOCKS if turn else 0)
        fresh = np.arange(block_count, block_count + added + _ANSWER_BLOCKS)
        block_count += len(fresh)
        prompt = np.concatenate([history, fresh[:added]])
        end_ms = issued_ms + round(_MEAN_LATENCY_MS * (0.5 + jitter.random()))
        requests.append(
            WorkloadRequest(end_ms - _LOOKUP_BEFORE_END_MS, end_ms - _SAVE_BEFORE_END_MS, prompt, fresh[added:])
        )
        if turn + 1 < _TURNS:
            heapq.heappush(waiting, (end_ms, client, turn + 1, prompt))
        elif started < conversations:
            started += 1
            heapq.heappush(waiting, (end_ms, client, 0, NO_BLOCKS))
    return Workload(
        name, requests, block_count, _BLOCK_TOKENS, ENGINE_BLOCK_TOKENS, sizes, _DEEPSEEK_V2_LITE_BYTES_PER_TOKEN
    )
