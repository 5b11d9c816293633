"""A thousand members on one thread, which join, list their pools, give up and try again as sidecars do.

They have a sidecar's deadlines and its back-off. Its own reporter takes four threads, too many for one process here.
"""

import asyncio
import time
from contextlib import closing, suppress

import numpy as np

from bench.plain_stream import PlainStream
from bench.results import WrongResult
from kvpool.protocol import deadlines
from kvpool.protocol.keys import KEY_BYTES
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.status import MemberStatus
from kvpool_sidecar.cache.reports import REPORT_KEYS
from kvpool_sidecar.directory.back_off import BackOff


class HerdMember:
    """No other has its blocks. Each heartbeat also has a query, so that it is kept told of the roster."""

    def __init__(self, metaserver: str, number: int, *, blocks: int) -> None:
        self.served_since = 0.0  # when it sent the last request that was answered with its whole pool listed
        self._metaserver = metaserver
        self._keys = np.random.default_rng(number).bytes(blocks * KEY_BYTES)
        self._hello = pb.Hello(address=f"127.0.0.1:{number + 1}", merges_rosters=True)  # never dialled
        self._status = MemberStatus(name=f"member-{number}", fingerprint="f", capacity_blocks=blocks).model_dump_json()

    async def run(self) -> None:
        back_off = BackOff()
        while True:
            with suppress(OSError, WrongResult), closing(PlainStream(self._metaserver)) as stream:
                await self._stay_joined(stream)
            self.served_since = 0.0
            await asyncio.sleep(back_off.after_failure(time.monotonic()))

    async def _stay_joined(self, stream: PlainStream) -> None:
        await _ask(stream, pb.Request(hello=self._hello, status=self._status), deadlines.DIRECTORY_ANSWER)
        step = REPORT_KEYS * KEY_BYTES
        for number, start in enumerate(range(0, len(self._keys), step), 1):
            report = pb.Report(number=number, retained=self._keys[start : start + step])
            await _ask(stream, pb.Request(report=report), deadlines.DIRECTORY_SILENCE)
        heartbeat = pb.Request(status=self._status, query=self._keys[:KEY_BYTES])
        while True:
            sent_at = time.monotonic()
            await _ask(stream, heartbeat, deadlines.DIRECTORY_SILENCE)
            self.served_since = sent_at
            await asyncio.sleep(deadlines.MEMBER_HEARTBEAT)


async def _ask(stream: PlainStream, request: pb.Request, timeout: float) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    stream.send(request)
    loop.add_reader(stream.socket, readable.set)
    try:
        async with asyncio.timeout(timeout):
            while await readable.wait() and not stream.receive():
                readable.clear()
    finally:
        loop.remove_reader(stream.socket)
