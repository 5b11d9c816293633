"""What the scheduler's logic may know of the engine's cache and of a request. An adapter provides both.

The engine keeps its layers in cache groups, each with blocks of its own size. A full-attention group needs every
block of a prefix, a window group only the last few, and a recurrent (Mamba) group only the state at its end.

A block key names one block of one group: the hash of all tokens up to the block's end, and the group's number.
`KeyMaker` turns block keys into the pool's keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

NULL_BLOCK = 0  # the device block that stands in a table where a request holds none

BlockKey = bytes
BlockTables = Sequence[Sequence[int]]  # a request's device blocks, by the number of their cache group

_GROUP_BYTES = 4


def block_key(block_hash: bytes, group: int) -> BlockKey:
    """The pool's keys are derived from these bytes, so changing them turns every stored block into a miss."""
    return block_hash + group.to_bytes(_GROUP_BYTES, "big")


def group_of(key: BlockKey) -> int:
    return int.from_bytes(key[-_GROUP_BYTES:], "big")


@dataclass(frozen=True, slots=True)
class CacheGroup:
    number: int
    block_tokens: int
    # How many of its last blocks a load reads that ends at a given token. None for full attention, which reads all.
    blocks_to_load: Callable[[int], int] | None = None
    is_sliding_window: bool = False
    is_recurrent: bool = False
    draft_tokens: int = 0  # for which a recurrent group keeps room in each step

    @property
    def is_full_attention(self) -> bool:
        return self.blocks_to_load is None


@dataclass(frozen=True, slots=True)
class CacheView:
    groups: tuple[CacheGroup, ...]
    hash_tokens: int  # from one of a request's block hashes to the next
    hash_lookahead_tokens: int = 0  # by which the hashes lag behind the tokens, with a draft model
    has_partial_tails: bool = False  # whether a hit may end at any hash, inside a block
    retention_interval: int | None = 0  # in tokens, between the recurrent states that the engine keeps. None: all


class RequestView(Protocol):
    """A live view: each member reads the engine's own request as it is at that moment, and nothing is copied."""

    @property
    def request_id(self) -> str: ...

    @property
    def cache(self) -> CacheView: ...

    @property
    def num_tokens(self) -> int:
        """Of the prompt and the answer so far."""

    @property
    def num_prompt_tokens(self) -> int: ...

    @property
    def num_settled_tokens(self) -> int:
        """Those that were computed by steps that have ended. A step in flight may yet reject its draft tokens."""

    @property
    def block_hashes(self) -> Sequence[bytes]: ...

    @property
    def load_failed(self) -> bool: ...

    @property
    def partial_tail_end(self) -> int | None:
        """The token at which the engine's latest match ends, if that is inside a block."""

    def update_keys(self) -> None:
        """Give a key to each block that has become full."""

    def keys(self, group: int, first: int, end: int | None = None) -> list[BlockKey]:
        """Return a new list with the keys of this range of a group's full blocks."""

    def partial_tail_key(self, group: int, end: int) -> BlockKey:
        """Return the key of a group's block as far as the token `end`."""

    @property
    def position(self) -> Callable[[BlockKey], int]:
        """A function that gives the token at which one of this request's keys ends. It is called for every block."""


def head_first(keys: Sequence[BlockKey], request: RequestView) -> list[BlockKey]:
    """The engine orders keys by cache group. The pool wants the head of the prefix first: it reclaims from the tail."""
    if len(request.cache.groups) == 1:
        return list(keys)
    return sorted(keys, key=request.position)
