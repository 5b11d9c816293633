"""Carry the ranks' news to the scheduler, together with the offloading connector's own report of their jobs."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata

from kvpool.engine.rank_news import RankNews


@dataclass
class RankMetadata(KVConnectorWorkerMetadata):
    jobs: OffloadingWorkerMetadata
    news: RankNews

    def aggregate(self, other: "RankMetadata") -> "RankMetadata":
        return RankMetadata(self.jobs.aggregate(other.jobs), self.news.merged(other.news))
