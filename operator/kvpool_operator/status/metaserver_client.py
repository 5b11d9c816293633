"""Ask a metaserver's admin API about its pool."""

from typing import NamedTuple

import aiohttp
from pydantic import ValidationError

from kvpool_common.address import Address
from kvpool_common.api.status import MemberStatus, Redundancy, parse_members

_TIMEOUT = aiohttp.ClientTimeout(total=5)


class MetaserverStatus(NamedTuple):
    members: list[MemberStatus]
    redundancy: float


async def fetch_status(session: aiohttp.ClientSession, address: Address) -> MetaserverStatus | None:
    """Return None if the metaserver does not answer, or if what answers is no metaserver."""

    async def get(route: str) -> bytes:
        url = f"http://{address}/v1/{route}"
        async with session.get(url, raise_for_status=True, timeout=_TIMEOUT) as reply:
            return await reply.read()

    try:
        members = parse_members(await get("members"))
        redundancy = Redundancy.model_validate_json(await get("redundancy"))
    except (aiohttp.ClientError, TimeoutError, ValidationError):
        return None
    return MetaserverStatus(members, redundancy.average)
