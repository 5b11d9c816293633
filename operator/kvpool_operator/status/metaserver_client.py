"""What a metaserver says of its pool."""

from typing import NamedTuple

import aiohttp
import msgspec

from kvpool_common.address import Address
from kvpool_operator.kube import names
from kvpool_operator.kube.models import KubeStruct


class Class(KubeStruct, frozen=True):
    blocks: int = 0


class Classes(KubeStruct, frozen=True):
    retained: Class = Class()
    reclaimable: Class = Class()


class Stats(KubeStruct, frozen=True):
    local_hits: int = 0
    peer_hits: int = 0
    misses: int = 0


class Member(KubeStruct, frozen=True):
    name: str
    engines: int = 0
    fingerprint: str = ""
    fingerprint_parts: dict[str, str] = msgspec.field(default_factory=dict)
    classes: Classes = Classes()
    stats: Stats = Stats()
    unreachable_peers: list[str] = msgspec.field(default_factory=list)
    notices: dict[str, str] = msgspec.field(default_factory=dict)


class _Redundancy(KubeStruct, frozen=True):
    average: float


class MetaserverStatus(NamedTuple):
    members: list[Member]
    redundancy: float


async def fetch_status(session: aiohttp.ClientSession, host: str) -> MetaserverStatus | None:
    """Return None if the metaserver does not answer."""

    async def get(route: str) -> bytes:
        url = f"http://{Address(host, names.METASERVER_ADMIN_PORT)}/v1/{route}"
        async with session.get(url, raise_for_status=True, timeout=aiohttp.ClientTimeout(total=5)) as reply:
            return await reply.read()

    try:
        members = msgspec.json.decode(await get("members"), type=list[Member])
        return MetaserverStatus(members, msgspec.json.decode(await get("redundancy"), type=_Redundancy).average)
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
        return None
