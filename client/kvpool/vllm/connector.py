"""The connector that vLLM loads. Users' configurations name this module and this class, so both names stay."""

import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvpool.vllm.releases import load_connector


class KVPoolConnector(load_connector(vllm.__version__)):  # type: ignore[misc]
    """Shares an engine's KV cache through its pod's sidecar. `settings` says what can be set."""


# MultiConnector finds the class of a child's statistics by its registered name only.
KVConnectorFactory.register_connector(KVPoolConnector.__name__, __name__, KVPoolConnector.__name__)
