"""What one round of the storm consists of. The seed alone decides it."""

from dataclasses import dataclass
from typing import NamedTuple

from kvpool_common.policy import POLICIES


class Model(NamedTuple):
    name: str
    block: int  # tokens
    slot_bytes: int
    pool_blocks: int  # on a pod's disk, or else in its memory; the live chats of 32 clients need about twice that
    device_blocks: int  # two or three chats
    longest_chat: int
    longest_answer: int
    # In bfloat16 the size of a prefill's chunks changes the output, and the CPU's two MLA kernels disagree. Every
    # engine of such a round computes one token of a request a step, so a cold run is vLLM's own hit of any length.
    token_by_token: bool = False
    recurrent: bool = False
    # A stale window block takes a reset in the middle of a long answer, and then a hit on that answer's prompt. So
    # such a round has more resets, and its users often ask again after a long answer.
    windowed: bool = False
    has_loras: bool = False


MODELS = (
    Model("mamba2", 32, 64 << 10, 200, 30, 352, 100, recurrent=True),
    Model("window", 32, 64 << 10, 240, 44, 352, 100, windowed=True),
    Model("dense", 32, 128 << 10, 120, 24, 352, 100, has_loras=True),
    # From 0.36, vLLM rounds this model's block up to its prefill kernel's chunks of 64 tokens.
    Model("gdn", 64, 64 << 10, 130, 22, 320, 66, token_by_token=True, recurrent=True),
    Model("mla", 16, 72 << 10, 90, 22, 96, 18, token_by_token=True),
)
TOLERANCE = 1e-3  # of a log-probability


@dataclass(frozen=True)
class Round:
    """The cycles of models, layouts and policies have no common factor, so 60 seeds in a row give every mixture."""

    seed: int
    answers: int
    clients: int
    has_disks: bool

    @property
    def memory_blocks(self):
        return self.model.pool_blocks // 2 if self.has_disks else self.model.pool_blocks

    @property
    def model(self):
        return MODELS[self.seed % len(MODELS)]

    @property
    def split(self):
        """A prefill and a decode engine, and not two mixed ones."""
        return self.seed % 4 == 2

    @property
    def policy(self):
        return list(POLICIES)[self.seed % len(POLICIES)]

    def vllm_is_wrong_after(self, prompt):
        """Without kvpool too, decode lacks a block if the window of 64 tokens begins at a block's edge after its pull.

        Such an answer is not compared. Its blocks must not reach the pools, nor change the chat's next answers.
        """
        return (
            self.split
            and self.model.name == "window"
            and len(prompt) > 64
            and (len(prompt) + 1) % self.model.block == 0
        )

    def __str__(self):
        layout = "prefill and decode" if self.split else "two mixed engines"
        disks = "disks" if self.has_disks else "no disks"
        return f"seed {self.seed}: {self.model.name}, {layout}, {self.policy}, {disks}"
