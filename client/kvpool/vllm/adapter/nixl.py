"""Apply the rules of `origin` to vLLM's requests, on an engine where NIXL's connector stands beside kvpool's."""

from typing import Any

from vllm.v1.request import Request, RequestStatus

from kvpool.engine.scheduler import origin
from kvpool.vllm.adapter.salting import set_apart

_PULLABLE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)  # as NIXL has it


def parameters_for_puller(request: Request, own_origin: str | None, *, connectors: Any) -> dict[str, Any] | None:
    """Return what to add to NIXL's parameters as `request` finishes. `connectors` is the engine's MultiConnector."""
    if not request.kv_transfer_params or request.status not in _PULLABLE:
        return None
    bidirectional = _is_bidirectional(connectors)
    return origin.parameters_for_puller(request.kv_transfer_params, own_origin, bidirectional=bidirectional)


def set_apart_if_foreign(request: Request, own_origin: str | None) -> bool:
    """Call this before vLLM has looked `request` up."""
    salt = origin.salt_if_foreign(request.kv_transfer_params or {}, own_origin, request.cache_salt)
    if salt is None:
        return False
    set_apart(request, salt)
    return True


def _is_bidirectional(connectors: Any) -> bool:
    schedulers = (getattr(child, "connector_scheduler", None) for child in getattr(connectors, "_connectors", ()))
    return any(getattr(scheduler, "is_bidirectional_kv_xfer_enabled", False) for scheduler in schedulers)
