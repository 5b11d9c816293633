"""Make the pool the storage of vLLM's OffloadingConnector, which handles cache groups, lookups and ranks."""

import copy
import dataclasses
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingSpec
from vllm.v1.kv_offload.factory import OffloadingSpecFactory

from kvpool.vllm.adapter.offloading_manager import ManagerAdapter
from kvpool.vllm.adapter.worker import IdleWorker


class PoolSpec(OffloadingSpec):
    caches: CanonicalKVCaches

    @classmethod
    def get_extra_config_keys(cls, extra_config: dict[str, Any]) -> frozenset[str]:
        return frozenset(extra_config)  # which are the connector's own

    def get_manager(self) -> ManagerAdapter:
        manager: ManagerAdapter = self.extra_config["manager_class"]()
        return manager

    def get_worker(self, kv_caches: CanonicalKVCaches) -> IdleWorker:
        """The connector puts the real one in its place, if these caches can use the pool."""
        self.caches = kv_caches
        return IdleWorker()


def as_offloading(config: VllmConfig, manager_class: type[ManagerAdapter]) -> VllmConfig:
    """Return `config` with the settings that the offloading connector reads, in place of the user's."""
    extra = {
        "spec_name": PoolSpec.__name__,
        "manager_class": manager_class,
        "offload_prompt_only": False,
        "access_mode": "read",  # `SaveQueue` makes the store jobs, since vLLM's own can read a block that was reused
    }
    config = copy.copy(config)
    config.kv_transfer_config = dataclasses.replace(config.kv_transfer_config, kv_connector_extra_config=extra)
    return config


OffloadingSpecFactory.register_spec(PoolSpec.__name__, __name__, PoolSpec.__name__)
