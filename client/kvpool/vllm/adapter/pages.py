"""Describe a rank's pages for `slot_layout`, and report them to the scheduler.

The layout is portable where vLLM certifies canonical pages, which have the same bytes under any tensor parallel size,
and each rank's page is one unbroken piece of its layer's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, CanonicalPageMapping
from vllm.v1.kv_offload.config import OffloadingConfig, OffloadingGroupConfig

from kvpool.engine.copies import slot_layout
from kvpool.engine.copies.slot_layout import PortablePage, SlotPart
from kvpool.engine.stand_down import Unsupported
from kvpool.vllm.adapter.kv_heads import Layer
from kvpool.vllm.adapter.rank_facts import RankFacts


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


def check_strides(config: OffloadingConfig, caches: CanonicalKVCaches, tensors: Mapping[str, torch.Tensor]) -> None:
    """vLLM's worker takes a recurrent layer's pages to be adjacent, which they are not if layers share each block."""
    for group, refs in zip(config.groups, caches.group_data_refs, strict=True):
        mapped = [caches.tensors[ref.tensor_idx].tensor for ref in refs]  # of bytes
        spans = {len(pages) * pages.stride(0) for pages in mapped}
        for name in group.layer_names:
            tensor = tensors[name]  # may have several of the kernel's blocks for each of the cache's
            if len(tensor) * tensor.stride(0) * tensor.element_size() not in spans:
                raise Unsupported(
                    f"vLLM's offloading worker misplaces the pages of {name} in this cache layout. "
                    "Unset VLLM_KV_CACHE_LAYOUT to use the pool."
                )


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
        description = repr([group.layer_names, sizes, heads, kinds])
        return slot_layout.portable_part([_portable_page(mapping) for mapping in mappings], description)

    sizes = [ref.page_size_bytes for ref in refs]
    shapes = [(layer.tensor.dtype, tuple(layer.tensor.shape[1:]), layer.tensor.stride()[2:]) for layer in own]
    description = repr([group.layer_names, sizes, heads, shapes, config.replicated_layout])
    rank, ranks = config.parallel.rank, config.parallel.world_size
    if config.replicated_layout:
        return slot_layout.replicated_part(sizes, description, rank=rank, ranks=ranks)
    return slot_layout.part_by_rank(sizes, description, ranks=ranks)


def _is_one_piece(mapping: CanonicalPageMapping) -> bool:
    """Return whether the rank's page is one piece of a page that is the same under any parallel sizes."""
    unbroken = len(mapping.runs) == 1 and mapping.runs[0].fragment_size == mapping.local_page_size_bytes
    return bool(mapping.parallelism_agnostic and unbroken)


def _portable_page(mapping: CanonicalPageMapping) -> PortablePage:
    return PortablePage(
        whole_size=mapping.canonical_page_size_bytes,
        offset=mapping.runs[0].canonical_offset,
        size=mapping.local_page_size_bytes,
        holders=mapping.num_writers,
        turn=mapping.writer_index,
    )
