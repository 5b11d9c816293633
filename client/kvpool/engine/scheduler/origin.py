"""Keep what a decode engine pulls from another version of its model out of the pool.

NIXL does not compare weights, so during a rolling update a new decode engine pulls from an old prefill engine. Saved
under the new fingerprint, those blocks would outlast the update. So prefill names its model among the parameters that
the router carries to decode, and a request from another origin is set apart: it neither loads nor saves, and vLLM's
own cache files its blocks under other hashes, where no request that does save can hit them.

With NIXL's `bidirectional_kv_xfer`, prefill also pulls a chat's last turn from decode, so decode names its model too.
"""

import functools
from typing import Any

from vllm.v1.request import Request, RequestStatus

from kvpool.engine.digests import digest
from kvpool.vllm.plugin import logger

_PARAMETER = "kvpool_origin"
_UNKNOWN = "unknown"  # the weights are still being read, or have changed
_UNNAMED = "unnamed"  # the source may run 0.1.0, whose blocks may be poisoned
_HANDED_OVER = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)  # as NIXL has it


def parameters_for_puller(request: Request, own_origin: str | None, *, connectors: Any) -> dict[str, Any] | None:
    """Return what to add to NIXL's parameters as `request` finishes. Where NIXL gives none, neither does this.

    `connectors` is the engine's MultiConnector.
    """
    given = request.kv_transfer_params
    if not given or given.get("do_remote_prefill") or request.status not in _HANDED_OVER:
        return None
    if not given.get("do_remote_decode") and not _is_bidirectional(connectors):
        return None
    # What was pulled from another origin is handed on with the rest, so those blocks are no one model's.
    return {_PARAMETER: _UNKNOWN if _foreign_origin(request, own_origin) else own_origin or _UNKNOWN}


def set_apart_if_foreign(request: Request, own_origin: str | None) -> bool:
    """Call this before vLLM has looked `request` up, on an engine with NIXL."""
    if (theirs := _foreign_origin(request, own_origin)) is None:
        return False
    if own_origin and theirs != _UNKNOWN:
        _warn_once()
    request.cache_salt = digest([_PARAMETER, theirs, request.cache_salt])
    request.block_hashes.clear()
    request.update_block_hashes()
    return True


def _foreign_origin(request: Request, own_origin: str | None) -> str | None:
    given = request.kv_transfer_params or {}
    if not isinstance(theirs := given.get(_PARAMETER), str):
        return _UNNAMED if given.get("do_remote_prefill") or given.get("remote_block_ids") else None
    return theirs if theirs != own_origin else None


def _is_bidirectional(connectors: Any) -> bool:
    schedulers = (getattr(child, "connector_scheduler", None) for child in getattr(connectors, "_connectors", ()))
    return any(getattr(scheduler, "is_bidirectional_kv_xfer_enabled", False) for scheduler in schedulers)


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "kvpool: requests that pull from another engine bypass the pool, since that one is not known to run the same "
        "model. Run kvpool, the same weights and the same salt on both, and have the router pass on all of the "
        "source's kv_transfer_params."
    )
