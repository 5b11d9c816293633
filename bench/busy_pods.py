"""The calls of many busy pods, each sent at its own time, whether or not the earlier ones have been answered."""

import select
import time
from collections import deque
from contextlib import ExitStack, closing

import numpy as np

from bench.plain_stream import PlainStream
from bench.results import require
from bench.usage import CpuMeter
from kvpool.protocol import deadlines
from kvpool.protocol.keys import KEY_BYTES
from kvpool_cli.local.processes import DaemonProcess
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.status import MemberStatus
from kvpool_sidecar.directory.reporter import MERGE_SECONDS

# A busy second has five requests of 2,048 tokens, each located and fetched, and reports as often as a sidecar sends
# small ones.
_QUERIES, _REPORTS, _STATUSES = 10, round(1 / MERGE_SECONDS), 4
_CALLS = _QUERIES + _REPORTS + _STATUSES
_QUERY_KEYS, _REPORT_KEYS = 128, 800 // _REPORTS
_HELD_PARTS = 100  # of one report's keys each
_PATIENCE_SECONDS = 60


class _Member:
    """Its pool is a window that moves round a ring of keys."""

    def __init__(self, metaserver: str, number: int) -> None:
        self.stream = PlainStream(metaserver)
        self.unanswered: deque[tuple[float, int, int]] = deque()  # when it was sent, and its saved and queried keys
        self._status = MemberStatus(name=f"member-{number}").model_dump_json()
        random = np.random.default_rng(number)
        self._ring = deque(random.bytes(_REPORT_KEYS * KEY_BYTES) for _ in range(2 * _HELD_PARTS))
        self._reports = 1
        listing = pb.Report(number=1, retained=b"".join(list(self._ring)[:_HELD_PARTS]))
        hello = pb.Hello(address=f"127.0.0.1:{number + 1}")  # never dialled
        self._send(pb.Request(hello=hello, status=self._status, report=listing))

    def replace(self) -> None:
        self._reports += 1
        report = pb.Report(number=self._reports, removed=self._ring[0], saved=self._ring[_HELD_PARTS])
        self._ring.rotate(-1)
        self._send(pb.Request(report=report), saved=_REPORT_KEYS)

    def query(self, owner: "_Member") -> None:
        """For keys from the middle of the owner's window, which no report on its way can have changed."""
        keys = owner._ring[_HELD_PARTS // 2] + owner._ring[_HELD_PARTS // 2 + 1]
        self._send(pb.Request(query=keys[: _QUERY_KEYS * KEY_BYTES]), queried=_QUERY_KEYS)

    def send_status(self) -> None:
        self._send(pb.Request(status=self._status))

    def _send(self, request: pb.Request, *, saved: int = 0, queried: int = 0) -> None:
        self.unanswered.append((time.monotonic(), saved, queried))
        self.stream.send(request)


class BusyPods(ExitStack):
    """Members that share the calls of any number of pods. Every key has one owner, and every answer is checked."""

    def __init__(self, metaserver: DaemonProcess, *, members: int) -> None:
        super().__init__()
        self.query_seconds: list[float] = []  # of the last run
        self._cpu, self._random = CpuMeter(metaserver.pid), np.random.default_rng(0)
        self._poll = self.enter_context(select.epoll())
        self._members: dict[int, _Member] = {}
        for number in range(members):
            member = _Member(metaserver.listen, number)
            self.enter_context(closing(member.stream))
            self._members[member.stream.socket.fileno()] = member
            self._poll.register(member.stream.socket, select.EPOLLIN)
        self._wait_for_answers()

    def cores_for(self, pods: float, *, seconds: float) -> float:
        """Return the metaserver's CPU time for each second of so many pods."""
        members = list(self._members.values())
        for member in members:  # one that was silent between two runs is hidden
            member.send_status()
        self._wait_for_answers()
        count = round(pods * _CALLS * seconds)
        times = np.sort(self._random.uniform(0, seconds, count))
        kinds = self._random.permutation(count) % _CALLS
        strides = self._random.integers(1, len(members), count)
        self.query_seconds.clear()
        cpu, start = self._cpu.seconds(), time.monotonic()
        for turn, (at, kind, stride) in enumerate(zip(times.tolist(), kinds.tolist(), strides.tolist(), strict=True)):
            if (early := start + at - time.monotonic()) > 0:
                time.sleep(early)
            member = members[turn % len(members)]
            if kind < _QUERIES:
                member.query(members[(turn + stride) % len(members)])
            elif kind < _QUERIES + _REPORTS:
                member.replace()
            else:
                member.send_status()
            self._take_answers(0)
        self._wait_for_answers()
        return (self._cpu.seconds() - cpu) / seconds

    def _wait_for_answers(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(member.unanswered for member in self._members.values()):
            require(time.monotonic() < deadline, "The metaserver stopped answering.")
            self._take_answers(deadlines.DIRECTORY_QUERY)

    def _take_answers(self, timeout: float) -> None:
        for fd, _ in self._poll.poll(timeout):
            member = self._members[fd]
            for answer in member.stream.receive():
                sent_at, saved, queried = member.unanswered.popleft()
                require(answer.owner_counts == b"\1\0" * saved, "The metaserver gave wrong owner counts.")
                require(int.from_bytes(answer.owner_masks).bit_count() == queried, "The metaserver named wrong owners.")
                if queried:
                    self.query_seconds.append(time.monotonic() - sent_at)
