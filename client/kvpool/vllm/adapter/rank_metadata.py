"""Carry the ranks' news to the scheduler, together with the offloading connector's own report of their jobs."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

from kvpool.engine.rank_news import RankNews


@dataclass
class RankMetadata(KVConnectorWorkerMetadata):
    jobs: OffloadingWorkerMetadata
    news: RankNews

    def aggregate(self, other: "RankMetadata") -> "RankMetadata":
        return RankMetadata(self.jobs.aggregate(other.jobs), self.news.merged(other.news))


def news_in(output: KVConnectorOutput | None) -> RankNews:
    """`output` is as the scheduler gets it, so beside NIXL it has the metadata of each connector."""
    meta = output.kv_connector_worker_meta if output else None
    parts = meta.metadata if isinstance(meta, MultiKVConnectorWorkerMetadata) else [meta]
    return next((part.news for part in parts if isinstance(part, RankMetadata)), RankNews())
