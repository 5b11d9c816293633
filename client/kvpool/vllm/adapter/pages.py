"""Decide where in a slot each rank's pages go. One slot holds one block of one cache group, for all layers and ranks.

Where vLLM certifies canonical pages (the same bytes under any tensor parallel size), the slot holds those, layer after
layer. A rank's page is then one unbroken piece of its layer's, and ranks that hold the same bytes (MLA, or more ranks
than KV heads) store them once. Other pages lie in rank order, and the parallel sizes become part of the fingerprint.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalPageMapping
from vllm.v1.kv_offload.config import OffloadingConfig, OffloadingGroupConfig

from kvpool.engine.copies.plan import Page
from kvpool.vllm.adapter.heads import Layer
from kvpool.vllm.adapter.rank_facts import RankFacts


@dataclass(frozen=True)
class SlotPart:
    """One rank's part of the slots of one cache group."""

    pages: Sequence[Page]  # in the order of vLLM's references to the group's tensors
    by_rank: bool  # whether the offsets count from this rank's place among equal parts of the slot, or from its start
    min_slot_bytes: int  # the smallest slot that holds all ranks' shares, if none is wider than this
    portable: bool
    description: str  # for the fingerprint; if portable, it is the same under any parallel sizes


@dataclass
class RankReport(KVConnectorHandshakeMetadata):
    """What a rank tells the scheduler at start-up. Only ranks see the tensors, so the slot size comes from these."""

    engine: str
    rank: int
    slot_parts: Sequence[SlotPart] = ()
    backends: Sequence[str] = ()
    refusal: str | None = None
    facts: RankFacts | None = None


def slot_bytes(ranks: Sequence[RankReport]) -> int:
    return max(part.min_slot_bytes for rank in ranks for part in rank.slot_parts)


def plan_slot_part(
    config: OffloadingConfig,
    group: OffloadingGroupConfig,
    refs: Sequence[CanonicalKVCacheRef],
    layers: Mapping[str, Layer],
) -> SlotPart:
    own = [layers[name] for name in group.layer_names]
    heads = [layer.kv_heads for layer in own]
    # A reference has no mapping if it is not one layer's whole page, but one head's, or all layers' together.
    whole_pages = len(refs) == len(own) and all(ref.mapping for ref in refs)
    mappings = [layer.mapping for layer in own if layer.mapping and _is_one_piece(layer.mapping)]
    if own and whole_pages and len(mappings) == len(own):
        sizes = [mapping.canonical_page_size_bytes for mapping in mappings]
        kinds = [(layer.tensor.dtype, layer.tensor.dim()) for layer in own]
        return SlotPart(
            _canonical_pages(mappings), False, sum(sizes), True, repr([group.layer_names, sizes, heads, kinds])
        )

    sizes = [ref.page_size_bytes for ref in refs]
    shapes = [(layer.tensor.dtype, tuple(layer.tensor.shape[1:]), layer.tensor.stride()[2:]) for layer in own]
    description = repr([group.layer_names, sizes, heads, shapes, config.replicated_layout])
    rank, ranks = config.parallel.rank, config.parallel.world_size
    if config.replicated_layout:
        return SlotPart(_end_to_end(sizes, writer=rank, writers=ranks), False, sum(sizes), False, description)
    return SlotPart(_end_to_end(sizes, writer=0, writers=1), True, ranks * sum(sizes), False, description)


def _is_one_piece(mapping: CanonicalPageMapping) -> bool:
    """Return whether the rank's page is one piece of a page that is the same under any parallel sizes."""
    unbroken = len(mapping.runs) == 1 and mapping.runs[0].fragment_size == mapping.local_page_size_bytes
    return bool(mapping.parallelism_agnostic and unbroken)


def _canonical_pages(mappings: Sequence[CanonicalPageMapping]) -> list[Page]:
    """Ranks that hold the same bytes take turns by layer, so that they share even the save of one block."""
    pages, start = [], 0
    for layer, mapping in enumerate(mappings):
        own_turn = layer % mapping.num_writers == mapping.writer_index
        pages.append(Page(start + mapping.runs[0].canonical_offset, mapping.local_page_size_bytes, own_turn))
        start += mapping.canonical_page_size_bytes
    return pages


def _end_to_end(sizes: Sequence[int], *, writer: int, writers: int) -> list[Page]:
    pages, start = [], 0
    for layer, size in enumerate(sizes):
        pages.append(Page(start, size, layer % writers == writer))
        start += size
    return pages
