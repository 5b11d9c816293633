"""The operator reads a metaserver of any release."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import test_utils, web
from pydantic import ValidationError

from kvpool_common.address import Address
from kvpool_common.api.status import MemberStatus
from kvpool_operator.status.metaserver_client import fetch_status

REDUNDANCY = {"policy": "newer", "blocks": 2, "ownerRecords": 3, "average": 1.5, "byOwners": {}, "added": 1}


def fetch(members, status=200, *, hand_overs="[]", hand_overs_status=200, sizing="Not Found", sizing_status=404):
    async def answer(request):
        if request.path == "/v1/sizing":
            return web.Response(text=sizing, status=sizing_status)
        if request.path == "/v1/hand-overs":
            return web.Response(text=hand_overs, status=hand_overs_status)
        return web.Response(text=members if request.path == "/v1/members" else json.dumps(REDUNDANCY), status=status)

    async def ask():
        async with test_utils.RawTestServer(answer) as server, aiohttp.ClientSession() as session:
            return await fetch_status(session, Address(server.host, server.port))

    return asyncio.run(ask())


def test_fields_roles_and_policies_of_another_release_do_no_harm():
    newer = {"name": "a", "role": "encode", "policy": "newer", "added": 1, "stats": {"localHits": 4, "added": 1}}

    members, redundancy, *_ = fetch(json.dumps([newer, {"name": "older", "role": "decode"}]))

    assert [(each.name, each.role, each.stats.local_hits) for each in members] == [
        ("a", "mixed", 4),
        ("older", "decode", 0),
    ]
    assert redundancy == 1.5


def test_hand_overs_are_read_with_the_fields_and_causes_of_another_release():
    [record] = fetch("[]", hand_overs='[{"id": "1", "handedOver": 4, "cause": "newer", "added": 1}]').hand_overs

    assert (record.handed_over, record.cause) == (4, "newer")


def test_a_metaserver_from_before_hand_overs_has_none_but_one_that_fails_does_not_answer():
    assert fetch("[]", hand_overs="Not Found", hand_overs_status=404).hand_overs == []
    assert fetch("[]", hand_overs_status=500) is None


def test_other_readers_of_a_status_refuse_an_unknown_role():
    with pytest.raises(ValidationError, match="role"):
        MemberStatus.model_validate_json('{"role": "encode"}')


@pytest.mark.parametrize(("body", "status"), [("[]", 503), ("<html>", 200), ('{"members": []}', 200)])
def test_an_error_or_the_answer_of_something_else_counts_as_no_answer(body, status):
    assert fetch(body, status) is None


def test_the_sentence_on_sizing_is_passed_on():
    assert fetch("[]", sizing='{"summary": "Buy more.", "points": []}', sizing_status=200).sizing == "Buy more."


@pytest.mark.parametrize(("body", "status"), [("Not Found", 404), ("", 500), ("", 200), ('{"summary": null}', 200)])
def test_a_metaserver_with_no_such_sentence_still_answers(body, status):
    assert fetch("[]", sizing=body, sizing_status=status) == ([], 1.5, [], "")
