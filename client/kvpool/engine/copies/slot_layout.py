"""Decide where in a slot each rank's pages go. One slot holds one block of one cache group, for all layers and ranks.

There are three layouts:

- Portable. The slot holds layer after layer, each with all of its KV heads in order, so engines of any tensor parallel
  size read the same bytes. A rank's page is one unbroken piece of its layer's.
- Replicated. All ranks hold the same pages, and the slot has them once.
- By rank. The slot is cut into equal parts, one for each rank. The parallel sizes then belong in the fingerprint.

Ranks that hold the same bytes (MLA, or more ranks than KV heads) take turns by layer to save them, so that they share
the work even of one block.

This is part of the pool's format: a change needs a new `FORMAT` in the fingerprint.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvpool.engine.copies.plan import Page


@dataclass(frozen=True)
class SlotPart:
    """One rank's part of the slots of one cache group."""

    pages: Sequence[Page]  # in the order of the group's tensors
    by_rank: bool  # whether the offsets count from this rank's place among equal parts of the slot, or from its start
    min_slot_bytes: int  # the smallest slot that holds all ranks' parts, if none is wider than this
    portable: bool
    description: str  # for the fingerprint; if portable, it is the same under any parallel sizes


class PortablePage(NamedTuple):
    """A rank's piece of a layer's whole page, which has all of the layer's KV heads."""

    whole_size: int
    offset: int
    size: int
    holders: int  # how many ranks hold this piece
    turn: int  # this rank's place among them


def portable_part(layers: Sequence[PortablePage], description: str) -> SlotPart:
    pages, start = [], 0
    for number, layer in enumerate(layers):
        pages.append(Page(start + layer.offset, layer.size, saved_here=number % layer.holders == layer.turn))
        start += layer.whole_size
    return SlotPart(pages, by_rank=False, min_slot_bytes=start, portable=True, description=description)


def replicated_part(sizes: Sequence[int], description: str, *, rank: int, ranks: int) -> SlotPart:
    pages = _end_to_end(sizes, holders=ranks, turn=rank)
    return SlotPart(pages, by_rank=False, min_slot_bytes=sum(sizes), portable=False, description=description)


def part_by_rank(sizes: Sequence[int], description: str, *, ranks: int) -> SlotPart:
    pages = _end_to_end(sizes, holders=1, turn=0)
    return SlotPart(pages, by_rank=True, min_slot_bytes=ranks * sum(sizes), portable=False, description=description)


def _end_to_end(sizes: Sequence[int], *, holders: int, turn: int) -> list[Page]:
    pages, start = [], 0
    for number, size in enumerate(sizes):
        pages.append(Page(start, size, saved_here=number % holders == turn))
        start += size
    return pages
