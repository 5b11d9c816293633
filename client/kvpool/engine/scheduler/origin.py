"""Keep what a decode engine pulls from another version of its model out of the pool.

NIXL does not compare weights, so during a rolling update a new decode engine pulls from an old prefill engine. Saved
under the new fingerprint, those blocks would outlast the update. So prefill names its model among the parameters that
the router carries to decode, and a request from another origin is set apart: it neither loads nor saves, and vLLM's
own cache files its blocks under other hashes, where no request that does save can hit them.

Another release of vLLM is another origin, since two releases never share blocks. NIXL refuses to pull from one, but a
user can turn that check off.

With NIXL's `bidirectional_kv_xfer`, prefill also pulls a chat's last turn from decode, so decode names its model too.

For a request with a LoRA adapter, the origin names the model together with the content of this engine's copy of it.
"""

import functools
from collections.abc import Mapping
from typing import Any

from kvpool.engine.digests import digest
from kvpool.engine.stand_down import logger

_PARAMETER = "kvpool_origin"
_UNKNOWN = "unknown"  # the weights or the adapter are not read yet, or have changed
_UNNAMED = "unnamed"  # the source may run 0.1.0, whose blocks may be poisoned


def origin_name(model_digest: str, vllm_version: str) -> str:
    return f"{model_digest}@{vllm_version}"


def parameters_for_puller(
    given: Mapping[str, Any], own_origin: str | None, *, bidirectional: bool
) -> dict[str, Any] | None:
    """Return what to add to NIXL's parameters as a request is answered. Where NIXL gives none, neither does this.

    `given` are the request's own `kv_transfer_params`.
    """
    if given.get("do_remote_prefill") or not (given.get("do_remote_decode") or bidirectional):
        return None
    # What was pulled from another origin is passed on with the rest, so those blocks are no one model's.
    if _foreign_origin(given, own_origin):
        return {_PARAMETER: _UNKNOWN}
    return {_PARAMETER: own_origin or _UNKNOWN}


def salt_if_foreign(given: Mapping[str, Any], own_origin: str | None, cache_salt: str | None) -> str | None:
    """If a request with these `kv_transfer_params` pulls from another origin, return the salt that sets it apart."""
    theirs = _foreign_origin(given, own_origin)
    if theirs is None:
        return None
    if own_origin and theirs != _UNKNOWN:
        _explain(theirs, own_origin)
    return digest([_PARAMETER, theirs, cache_salt])


def _foreign_origin(given: Mapping[str, Any], own_origin: str | None) -> str | None:
    theirs = given.get(_PARAMETER)
    if not isinstance(theirs, str):
        return _UNNAMED if given.get("do_remote_prefill") or given.get("remote_block_ids") else None
    return theirs if theirs != own_origin else None


def _explain(theirs: str, own_origin: str) -> None:
    their_version, own_version = theirs.partition("@")[2], own_origin.partition("@")[2]
    if their_version and their_version != own_version:
        _note_upgrade_once(own_version)
    else:
        _warn_once()


@functools.cache
def _note_upgrade_once(own_version: str) -> None:
    logger.info(
        "kvpool: requests that pull from another release of vLLM than %s bypass the pool until the upgrade is done.",
        own_version,
    )


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "kvpool: requests that pull from another engine bypass the pool, since that one is not known to run the same "
        "model. Run kvpool, the same weights, LoRA adapters and salt on both, and have the router pass on all of the "
        "source's kv_transfer_params."
    )
