"""The sidecar's admin API and metrics."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import Metric

from kvpool_common.address import Address
from kvpool_common.api.status import MemberStatus, Occupancy, Stats
from kvpool_common.auth.token import NotAllowed, check_bearer
from kvpool_common.serving.admin import admin_app, counter, gauge
from kvpool_sidecar.app import Sidecar
from kvpool_sidecar.cache.block_pool import Cause

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def sidecar_app(sidecar: Sidecar) -> FastAPI:
    app = admin_app("sidecar", unready=sidecar.unready, metrics=lambda: _metrics(sidecar))

    @app.get("/v1/classes", summary="How full the pool is, by class")
    def classes() -> Occupancy:
        return sidecar.status()

    @app.get("/v1/stats", summary="Hits, misses and saves")
    def stats() -> Stats:
        return sidecar.status().stats

    @app.get("/v1/status", summary="All that the metaserver shows of this sidecar")
    def status() -> MemberStatus:
        return sidecar.status()

    @app.post("/v1/reset", summary="Empty this pool and withdraw its entries")
    def reset(request: Request, bearer: _Bearer) -> Occupancy:
        try:
            token = sidecar.token.required_of(Address(*request.scope["client"]), sidecar.settings.admin)
            check_bearer(f"Bearer {bearer.credentials}" if bearer else None, token)
        except NotAllowed as error:
            raise HTTPException(401, str(error), headers={"WWW-Authenticate": "Bearer"}) from None
        sidecar.reset()
        return sidecar.status()

    return app


def _metrics(sidecar: Sidecar) -> Iterator[Metric]:
    status, counts, tallies = sidecar.status(), sidecar.store.counts, sidecar.store.tallies
    stats, classes = status.stats, dict(status.classes)
    yield gauge("blocks", "Resident blocks.", {name: c.blocks for name, c in classes.items()}, by="class")
    yield gauge("capacity_blocks", "Slots in the pool; 0 until an engine attaches.", status.capacity_blocks)
    yield gauge("block_bytes", "The size of a slot.", status.block_bytes)
    yield gauge("leased_blocks", "Slots that are being read or written.", stats.leased)
    yield gauge("engines", "Attached engines.", status.engines)
    yield gauge("pool_allocated", "1 once the pool has its memory.", sidecar.store.allocated)
    yield gauge("metaserver_connected", "1 while the metaserver answers.", sidecar.directory.sharing)
    yield gauge("transport_up", "1 while the NIXL agent runs.", status.transport != "none")
    yield counter("evictions", "Evicted blocks.", {name: c.evicted for name, c in classes.items()}, by="class")
    yield counter("demotions", "Blocks made reclaimable.", {c.value: counts.demoted[c] for c in Cause}, by="cause")
    yield counter("promotions", "Blocks made retained again.", counts.promoted)
    yield counter("hits", "Blocks loaded.", {"local": stats.local_hits, "peer": stats.peer_hits}, by="source")
    yield counter("misses", "Blocks asked for and not loaded.", stats.misses)
    yield counter("saved_blocks", "New blocks saved by engines.", stats.saved)
    yield counter("dropped_saves", "Blocks that could not be saved.", stats.dropped_saves)
    yield counter("fetched_bytes", "Bytes fetched from peers.", stats.fetched_bytes)
    yield counter("failed_fetches", "Pieces that a peer failed to supply.", tallies.failed_fetches)
    checkpoints = {
        "admitted": stats.checkpoints_admitted,
        "withdrawn": stats.checkpoints_withdrawn,
        "hit": stats.checkpoint_hits,
    }
    yield counter("checkpoints", "Decode checkpoints.", checkpoints, by="event")
    errors = {side: tallies.protocol_errors[side] for side in ("engine", "peer", "metaserver")}
    yield counter("protocol_errors", "Malformed calls and answers, by their sender.", errors, by="from")
