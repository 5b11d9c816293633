"""Blocks as the engine describes them, and the events about them. An adapter translates both."""

from enum import IntEnum
from typing import NamedTuple

from kvpool.engine.scheduler.loras import Lora, LoraBlocks


class Adapter(NamedTuple):
    """A LoRA adapter as requests name it, and the content that computed their blocks."""

    lora: Lora
    blocks: LoraBlocks


class Run(NamedTuple):
    """Consecutive whole blocks of one prefix."""

    parent: bytes | None  # the hash of the block before them
    hashes: list[bytes]
    tokens: list[int]
    extras: list[object]  # for each block, whatever else the engine says about it
    adapter: Adapter | None

    @property
    def awaits_adapter(self) -> bool:
        """The pool's keys include the content of the adapter, which is known once a rank has loaded it."""
        return self.adapter is not None and not (self.adapter.blocks.content or self.adapter.blocks.spoiled)


class Medium(IntEnum):
    MEMORY = 0
    DISK = 1


class Stored(NamedTuple):
    run: Run
    medium: Medium


class Removed(NamedTuple):
    hashes: list[bytes]
    medium: Medium


Event = Stored | Removed
