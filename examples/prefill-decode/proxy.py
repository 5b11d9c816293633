"""A round-robin proxy for vLLM engines that split prefill from decode with NIXL. It needs only what vLLM's image has.

    python proxy.py --port 8000 --prefill http://p0:8000 http://p1:8000 --decode http://d0:8000 http://d1:8000

A prefill engine computes the prompt and answers with where its blocks are. A decode engine pulls them and writes the
answer. The proxy knows nothing of kvpool: any engine may get any turn of a chat.
"""

import argparse
import itertools
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

MAX_REQUEST_BYTES = 64 << 20
CONNECT_SECONDS = 5


def prefill_part(body: dict[str, Any]) -> dict[str, Any]:
    """The same prompt, with an answer of one token."""
    dropped = ("stream_options", "max_completion_tokens", "min_tokens")
    return {name: value for name, value in body.items() if name not in dropped} | {
        "max_tokens": 1,
        "stream": False,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }


class Engines:
    """The engines of one role, taken in turn."""

    def __init__(self, urls: list[str]) -> None:
        self._urls = [url.rstrip("/") for url in urls]
        self._turns = itertools.count()

    def in_turn(self) -> list[str]:
        first = next(self._turns) % len(self._urls)
        return self._urls[first:] + self._urls[:first]


class Proxy:
    def __init__(self, *, prefill: list[str], decode: list[str]) -> None:
        self._prefill, self._decode = Engines(prefill), Engines(decode)
        self._any = Engines(decode)  # its own turns, so that other routes do not skew the decode engines' load

    async def connections(self, _: web.Application) -> AsyncIterator[None]:
        # No keep-alive: vLLM closes idle connections, and a POST that meets the close cannot be retried safely.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        ) as self._session:
            yield

    async def complete(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise web.HTTPBadRequest(text="The request's body must be a JSON object.")
        async with await self._send(self._prefill, request, prefill_part(body)) as reply:
            if not reply.ok:
                return await self._relay(reply, request)
            body["kv_transfer_params"] = (await reply.json()).get("kv_transfer_params")
        async with await self._send(self._decode, request, body) as reply:
            return await self._relay(reply, request)

    async def models(self, request: web.Request) -> web.StreamResponse:
        async with await self._send(self._any, request, None) as reply:
            return await self._relay(reply, request)

    async def _send(self, engines: Engines, request: web.Request, body: object) -> aiohttp.ClientResponse:
        headers = {name: request.headers[name] for name in ("Authorization", "X-Request-Id") if name in request.headers}
        urls = engines.in_turn()
        for url in urls:
            try:
                return await self._session.request(request.method, url + request.path, json=body, headers=headers)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                continue  # nothing was sent, so the next engine can take it
        raise web.HTTPBadGateway(text=f"None of these engines accepts connections: {', '.join(urls)}")

    @staticmethod
    async def _relay(reply: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
        await response.prepare(request)
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
        await response.write_eof()
        return response


async def health(_: web.Request) -> web.Response:
    return web.Response()


def main() -> None:
    parser = argparse.ArgumentParser(description="A round-robin proxy for prefill and decode engines.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--prefill", nargs="+", action="extend", required=True, metavar="URL")
    parser.add_argument("--decode", nargs="+", action="extend", required=True, metavar="URL")
    flags = parser.parse_args()

    proxy = Proxy(prefill=flags.prefill, decode=flags.decode)
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.cleanup_ctx.append(proxy.connections)
    app.router.add_post("/v1/completions", proxy.complete)
    app.router.add_post("/v1/chat/completions", proxy.complete)
    app.router.add_get("/v1/models", proxy.models)
    app.router.add_get("/health", health)
    # A client that hangs up cancels its handler, which closes the engine's connection and so aborts the request.
    web.run_app(app, host=flags.host, port=flags.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
