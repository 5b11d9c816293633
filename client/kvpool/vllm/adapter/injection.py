"""Add the connector to the user's configuration, or say why it cannot be added."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig

from kvpool.engine.stand_down import Unsupported, logger
from kvpool.vllm.adapter import fingerprint
from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.settings import FROM_PLUGIN, ConnectorSettings

_NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
_ROLE_OF_NIXL = {("kv_producer",): "prefill", ("kv_consumer",): "decode"}

Child = dict[str, Any]


def build_config(args: Any, create: Callable[[], VllmConfig], connector: type, reader: ConfigReader) -> VllmConfig:
    """Return what `create` makes of `args` once `connector` is among their connectors."""
    theirs = args.kv_transfer_config
    children = _children(theirs)
    if by_hand := [child for child in children if child["kv_connector"] == connector.__name__]:
        settings = ConnectorSettings.read(by_hand[0].get("kv_connector_extra_config", {}))
        if settings.loads:  # a child cannot set the policy itself
            args.kv_transfer_config = dataclasses.replace(theirs, kv_load_failure_policy="recompute")
        return create()
    if args.kv_offloading_size is not None:
        raise Unsupported("--kv-offloading-size replaces every other connector. Remove it to use the pool.")
    if others := [child["kv_connector"] for child in children if child["kv_connector"] not in _NIXL]:
        raise Unsupported(f"{others[0]} is configured, and kvpool works only beside NIXL. Remove it to use the pool.")

    nixl_roles = tuple(child["kv_role"] for child in children)
    settings = ConnectorSettings.read({FROM_PLUGIN: {}}, default_role=_ROLE_OF_NIXL.get(nixl_roles, "mixed"))
    args.kv_transfer_config = _with_pool(theirs, children, settings, connector)
    config = create()
    _keep_embeddings_closed(config, args, theirs)
    reader.check_engine(config)
    _own_extra(config.kv_transfer_config)[FROM_PLUGIN] = fingerprint.snapshot(config, reader)
    reader.keep_routes_closed(connector.__name__)
    logger.info("kvpool is on, with the role %s and the socket %s.", settings.role, settings.socket)
    return config


def _children(theirs: KVTransferConfig | None) -> list[Child]:
    if theirs is None or theirs.kv_connector is None:
        return []
    if theirs.kv_connector == "MultiConnector":
        return list(theirs.kv_connector_extra_config["connectors"])
    child = dataclasses.asdict(theirs)
    del child["engine_id"]  # MultiConnector hands down its own, and raises if a child has one
    return [child]


def _with_pool(
    theirs: KVTransferConfig | None, children: list[Child], settings: ConnectorSettings, connector: type
) -> KVTransferConfig:
    pool = {
        "kv_connector": connector.__name__,
        "kv_connector_module_path": connector.__module__,
        "kv_role": "kv_both",  # vLLM defers the reuse of blocks under overlapped steps only for a consumer
        "kv_connector_extra_config": {"socket": settings.socket, "role": settings.role, FROM_PLUGIN: {}},
    }
    if theirs is None or not children:
        return KVTransferConfig(**pool, kv_load_failure_policy="recompute")
    # The outer role and engine id stay as given: some models read the first, and proxies the second.
    return dataclasses.replace(
        theirs,
        kv_connector="MultiConnector",
        kv_connector_module_path=None,
        kv_connector_extra_config={**theirs.kv_connector_extra_config, "connectors": [*children, pool]},
        kv_load_failure_policy="recompute" if settings.loads else theirs.kv_load_failure_policy,
    )


def _own_extra(transfer: KVTransferConfig) -> dict[str, Any]:
    extra: dict[str, Any] = transfer.kv_connector_extra_config
    return extra["connectors"][-1]["kv_connector_extra_config"] if "connectors" in extra else extra


def _keep_embeddings_closed(config: VllmConfig, args: Any, theirs: KVTransferConfig | None) -> None:
    """vLLM lets the clients of any KV consumer send raw multimodal embeddings. Adding a cache must not allow that."""
    encoder = config.ec_transfer_config
    consumer = (theirs and theirs.is_kv_consumer) or (encoder and encoder.is_ec_consumer)
    if (multimodal := config.model_config.multimodal_config) and not consumer:
        multimodal.enable_mm_embeds, multimodal.allow_missing_mm_embeddings = args.enable_mm_embeds, False
