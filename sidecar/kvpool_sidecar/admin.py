"""The sidecar's admin API."""

from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from kvpool_common.address import Address
from kvpool_common.api.status import MemberStatus, Occupancy, Stats
from kvpool_common.auth.token import NotAllowed, check_bearer
from kvpool_common.serving.admin import admin_app
from kvpool_sidecar.app import Sidecar
from kvpool_sidecar.metrics import prometheus_metrics

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def sidecar_app(sidecar: Sidecar) -> FastAPI:
    app = admin_app("sidecar", unready=sidecar.unready, metrics=lambda: prometheus_metrics(sidecar.readings()))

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
        if not sidecar.reset():
            raise HTTPException(503, "The pool is not open, so nothing was reset. Ask again once /readyz answers.")
        return sidecar.status()

    return app
