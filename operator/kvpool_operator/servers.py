"""The operator's two ports: the webhook's, and the one for probes and metrics.

Both are served by the event loop that does the work, so a probe fails if that loop is stuck.
"""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path

import kopf
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kvpool_common.address import Address
from kvpool_common.errors import StartupError
from kvpool_common.serving.listening import listen_on
from kvpool_common.serving.strangers import Strangers

_MAX_CONNECTIONS = 256  # aiohttp takes any number, and keeps a silent one for an hour


class WebhookServer(kopf.WebhookServer):
    def __init__(self, listen: Address, tls_dir: Path) -> None:
        """Raise StartupError for what kopf would report late, and with a traceback."""
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls_dir / "tls.crt", tls_dir / "tls.key")
        except OSError as error:
            raise StartupError(f"Cannot load tls.crt and tls.key from {tls_dir} ({error}). Check --tls-dir.") from error
        listen_on(listen, flag="--listen").close()
        super().__init__(
            addr=None if listen.host == "::" else listen.host,  # to asyncio, "::" is IPv6 alone and None is both
            port=listen.port,
            certfile=tls_dir / "tls.crt",
            pkeyfile=tls_dir / "tls.key",
            file_check_interval=2,
        )
        self.is_listening = False
        Strangers(listen.port, most=_MAX_CONNECTIONS).start()

    async def __call__(self, fn: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        async for listening_at in super().__call__(fn):
            self.is_listening = True
            yield listening_at

    @staticmethod
    async def _serve(fn: kopf.WebhookFn, request: web.Request) -> web.Response:
        """The API server would keep its connection, even to a replica that has left the Service.

        It does not repeat a call that meets that connection's end, and the pod would get no sidecar.
        """
        response = await kopf.WebhookServer._serve(fn, request)
        response.force_close()
        return response


@asynccontextmanager
async def serving_admin(
    address: Address, *, unready: Callable[[], str | None], metrics: Callable[[], bytes]
) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        reason = unready()
        return web.Response(
            text=f"{reason or 'ok'}\n", status=HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK
        )

    async def prometheus(_: web.Request) -> web.Response:
        response = web.Response(body=metrics(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        response.force_close()  # as it stops, kopf waits for every task, and an open connection has one
        return response

    listener = listen_on(address, flag="--admin")
    Strangers(address.port, most=_MAX_CONNECTIONS).start()
    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", prometheus)])
    runner = web.AppRunner(app, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
