"""What the operator makes of the API server's refusals. tests/cluster has its calls to a real one."""

import asyncio
import json

import pytest
from aiohttp import test_utils, web
from kubernetes.aio.client import ApiClient, Configuration

from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.resources.metaserver import token_secret
from tests.unit.operator.builders import pool


def ask(call, answer):
    async def serve_and_call():
        async with test_utils.RawTestServer(answer) as server:
            configuration = Configuration(host=f"http://{server.host}:{server.port}")
            async with ApiClient(configuration) as client:
                return await call(KubeApi(client))

    return asyncio.run(serve_and_call())


def refusal(status, message):
    return web.Response(status=status, body=json.dumps({"message": message}).encode(), content_type="application/json")


def test_a_pool_that_is_not_there_is_none():
    async def answer(request):
        return refusal(404, "not found")

    assert ask(lambda api: api.pool("llm", "chat"), answer) is None


@pytest.mark.parametrize(
    ("reply", "message"),
    [(refusal(403, "exceeded quota"), "exceeded quota"), (web.Response(status=502, text="<html>"), "Bad Gateway")],
)
def test_a_refusal_gives_its_status_and_a_message_for_people(reply, message):
    async def answer(request):
        return reply

    with pytest.raises(ApiError) as raised:
        ask(lambda api: api.pool("llm", "chat"), answer)

    assert (raised.value.status, str(raised.value)) == (reply.status, message)


def test_a_lost_connection_is_an_error_with_no_status():
    async def answer(request):
        request.transport.close()
        return web.Response()

    with pytest.raises(ApiError, match="does not answer") as raised:
        ask(KubeApi.check, answer)

    assert raised.value.status is None


def test_a_secret_that_is_there_costs_only_a_dry_run():
    asked = []

    async def answer(request):
        asked.append(f"{request.method} {request.path_qs}")
        return refusal(409, "already exists")

    ask(lambda api: api.create_if_absent(token_secret(pool(), "token")), answer)

    assert asked == ["POST /api/v1/namespaces/llm/secrets?dryRun=All"]
