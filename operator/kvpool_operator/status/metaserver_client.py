"""Ask a metaserver's admin API about its pool."""

import textwrap
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
from pydantic import BaseModel, TypeAdapter, ValidationError

from kvpool_common.address import Address
from kvpool_common.api.hand_over import HandOver
from kvpool_common.api.status import MemberStatus, Redundancy, parse_members

_TIMEOUT = aiohttp.ClientTimeout(total=5)
_HAND_OVERS = TypeAdapter(list[HandOver])
_MAX_SUMMARY = 400


class _Sizing(BaseModel):
    summary: str


class MetaserverStatus(NamedTuple):
    members: list[MemberStatus]
    redundancy: float
    hand_overs: list[HandOver]  # the latest that have finished, oldest first
    sizing: str = ""  # what more memory would buy, in a sentence


async def fetch_status(session: aiohttp.ClientSession, address: Address) -> MetaserverStatus | None:
    """Return None if the metaserver does not answer, or if what answers is no metaserver."""

    async def get(route: str) -> bytes:
        url = f"http://{address}/v1/{route}"
        async with session.get(url, raise_for_status=True, timeout=_TIMEOUT) as reply:
            return await reply.read()

    async def get_hand_overs() -> list[HandOver]:
        try:
            return _HAND_OVERS.validate_json(await get("hand-overs"))
        except aiohttp.ClientResponseError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return []  # in an upgrade, the earlier metaserver serves until the new one does

    async def get_sizing() -> str:
        try:
            return textwrap.shorten(_Sizing.model_validate_json(await get("sizing")).summary, _MAX_SUMMARY)
        except (aiohttp.ClientError, TimeoutError, ValidationError):
            return ""  # it is only advice, and an earlier metaserver has none

    try:
        members = parse_members(await get("members"))
        redundancy = Redundancy.model_validate_json(await get("redundancy"))
        hand_overs = await get_hand_overs()
    except (aiohttp.ClientError, TimeoutError, ValidationError):
        return None
    return MetaserverStatus(members, redundancy.average, hand_overs, await get_sizing())
