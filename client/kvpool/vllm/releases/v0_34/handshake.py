"""Give each child of a MultiConnector its own handshake.

Up to 0.34, vLLM takes the first that a child offers and hands it to all. Beside NIXL, the ranks' reports would be lost.
"""

import functools
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from kvpool.vllm.adapter.connector import ConnectorAdapter


@dataclass
class _Handshakes(KVConnectorHandshakeMetadata):
    by_child: list[KVConnectorHandshakeMetadata | None]


@functools.cache
def install() -> None:
    """Another engine of this process, which has no pool, keeps vLLM's way."""
    get_first, set_for_all = MultiConnector.get_handshake_metadata, MultiConnector.set_xfer_handshake_metadata_pp_aware

    def get_each(multi: MultiConnector) -> KVConnectorHandshakeMetadata | None:
        if not _has_pool(multi):
            return get_first(multi)
        return _Handshakes([child.get_handshake_metadata() for child in multi.sub_connectors])

    def set_each(multi: MultiConnector, by_rank: dict[tuple[int, int], _Handshakes]) -> None:
        if not _has_pool(multi):
            set_for_all(multi, by_rank)
            return
        for at, child in enumerate(multi.sub_connectors):
            if own := {rank: each.by_child[at] for rank, each in by_rank.items() if each.by_child[at] is not None}:
                child.set_xfer_handshake_metadata_pp_aware(own)

    MultiConnector.get_handshake_metadata = get_each
    MultiConnector.set_xfer_handshake_metadata_pp_aware = set_each


def _has_pool(multi: MultiConnector) -> bool:
    return any(isinstance(child, ConnectorAdapter) for child in multi.sub_connectors)
