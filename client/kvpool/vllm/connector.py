"""The connector that vLLM loads. Users' configurations name this module and this class, so both names stay."""

from kvpool.vllm.adapter.connector import ConnectorAdapter, register_connector


class KVPoolConnector(ConnectorAdapter):
    """Shares an engine's KV cache through its pod's sidecar. `settings` says what can be set."""


register_connector(KVPoolConnector)
