"""How the configuration of vLLM 0.36 is read."""

from vllm.config import VllmConfig
from vllm.renderers import online_renderer

from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.adapter.refusals import Refusals
from kvpool.vllm.releases.v0_36.known import KNOWN


class Reader(ConfigReader):
    known = KNOWN

    def own_refusals(self, config: VllmConfig) -> Refusals:
        policy = config.kv_transfer_config and config.kv_transfer_config.get_from_extra_config("load_policy", None)
        return super().own_refusals(config) | {
            "kvpool cannot share a load with another connector. Remove MultiConnector's load_policy to use the pool.": (
                policy is not None
            )
        }

    def keep_routes_closed(self, connector_name: str) -> None:
        """Unless a connector is listed as a mere cache, a chat client may send token ids in place of the template's."""
        online_renderer._OFFLOAD_ONLY_CONNECTORS |= {connector_name}
