"""The part of the admin API that both daemons have."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata, resources

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.telemetry import TelemetryConfig
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from kvpool_common.api.durations import BUCKETS, Durations
from kvpool_common.descriptors import note_if_shortage

_NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def admin_app(daemon: str, *, unready: Callable[[], str | None], metrics: Callable[[], Iterable[Metric]]) -> FastAPI:
    """`unready` must not block."""
    # No /docs: that page loads its scripts from outside.
    app = FastAPI(
        title=f"kvpool {daemon}",
        version=metadata.version("kvpool"),
        docs_url=None,
        redoc_url=None,
        telemetry=_NO_TELEMETRY,
        dependencies=[Depends(_refuse_web_pages)],
        exception_handlers={OSError: _answer_shortage},
    )
    page = (
        resources.files("kvpool_common.serving")
        .joinpath("page.html")
        .read_text(encoding="utf-8")
        .replace("$daemon", daemon)
    )

    class Metrics(Collector):
        def collect(self) -> Iterable[Metric]:
            return metrics()

    @app.get("/", response_class=HTMLResponse, summary="The pool at a glance")
    def home() -> str:
        return page

    # The probes are coroutines, so that they never queue behind handlers that wait for a lock.
    @app.get("/healthz", response_class=PlainTextResponse, summary="The process answers")
    async def healthz() -> str:
        return "ok\n"

    @app.get("/readyz", response_class=PlainTextResponse, summary="It serves; otherwise 503, and why not")
    async def readyz() -> Response:
        reason = unready()
        return PlainTextResponse(f"{reason or 'ok'}\n", 503 if reason else 200)

    @app.get("/metrics", response_class=PlainTextResponse, summary="Prometheus metrics")
    def prometheus() -> Response:
        return Response(generate_latest(Metrics()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


async def _refuse_web_pages(request: Request) -> None:
    """Any site can make a browser post to loopback, where a daemon may have no token. Browsers name the site."""
    if request.method not in ("GET", "HEAD") and "origin" in request.headers:
        raise HTTPException(403, "A web page may not change the pool. Send this request with no Origin header.")


async def _answer_shortage(request: Request, error: OSError) -> Response:
    if not note_if_shortage(error):
        raise error
    return PlainTextResponse("This daemon is out of file descriptors.\n", 503)


def gauge(name: str, description: str, value: float | Mapping[str, float], by: str = "") -> Metric:
    return _filled(GaugeMetricFamily(f"kvpool_{name}", description, labels=[by] if by else []), value)


def counter(name: str, description: str, value: float | Mapping[str, float], by: str = "") -> Metric:
    return _filled(CounterMetricFamily(f"kvpool_{name}", description, labels=[by] if by else []), value)


def histogram(name: str, description: str, durations: Durations) -> Metric:
    counts = itertools.accumulate(durations.counts.get(bucket, 0) for bucket in BUCKETS)
    buckets = list(zip(BUCKETS, counts, strict=True))
    return HistogramMetricFamily(f"kvpool_{name}", description, buckets=buckets, sum_value=durations.seconds)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, value: float | Mapping[str, float]) -> Metric:
    if isinstance(value, Mapping):
        for label, count in value.items():
            family.add_metric([label], count)
    else:
        family.add_metric([], value)
    return family
