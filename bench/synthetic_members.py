"""Synthetic sidecars: real gRPC streams to a live metaserver, with made-up keys and no pool behind them."""

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from bench.results import require
from bench.usage import CpuMeter
from kvpool.protocol import deadlines
from kvpool.protocol.keys import NO_KEYS, Keys
from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import DaemonProcess
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.proto.directory_pb2_grpc import DirectoryStub
from kvpool_common.api.status import MemberStatus
from kvpool_common.serving.rpc import open_channel


class SyntheticMember:
    def __init__(self, metaserver: str, number: int) -> None:
        self.held: deque[Keys] = deque()  # oldest first
        status = MemberStatus(name=f"member-{number}").model_dump_json()
        self._outgoing: queue.SimpleQueue[pb.Request | None] = queue.SimpleQueue()
        self._reports = itertools.count(1)
        self._lock = threading.Lock()
        self._channel = open_channel(metaserver)
        self._answers = DirectoryStub(self._channel).Join(iter(self._outgoing.get, None))
        self.ask(pb.Request(hello=pb.Hello(address=f"127.0.0.1:{number + 1}"), status=status))  # never dialled

    def ask(self, request: pb.Request) -> pb.Answer:
        with self._lock:
            self._outgoing.put(request)
            answer: pb.Answer = next(self._answers)
            self.heard_at = time.monotonic()
        return answer

    def report(self, saved: Keys, removed: Keys = NO_KEYS) -> None:
        report = pb.Report(number=next(self._reports), saved=saved.tobytes(), removed=removed.tobytes())
        counts = np.frombuffer(self.ask(pb.Request(report=report)).owner_counts, np.uint16)
        require(len(counts) == len(saved) and (counts == 1).all(), "The metaserver gave wrong owner counts.")
        self.held.append(saved)

    def take_oldest(self, count: int) -> Keys:
        keys = self.held.popleft()
        while len(keys) < count:
            keys = np.concatenate([keys, self.held.popleft()])
        if len(keys) > count:
            self.held.appendleft(keys[count:])
        return keys[:count]

    def close(self) -> None:
        self._outgoing.put(None)
        self._channel.close()


class LoadedMetaserver:
    """A metaserver and its members, who take turns. Every key has one owner, which costs the most per record."""

    def __init__(self, metaserver: DaemonProcess, members: list[SyntheticMember]) -> None:
        self.process, self.cpu = metaserver, CpuMeter(metaserver.pid)
        self.records = 0
        self._random = np.random.default_rng(0)
        # Neighbours in turn have their bits in different words of a row, so no page of a word stays untouched.
        self._turns = itertools.cycle([member for bit in range(64) for member in members[bit::64]])

    def fill(self, records: int, *, per_call: int) -> None:
        while self.records < records:
            self.insert(min(per_call, records - self.records))

    def insert(self, count: int) -> None:
        keys = self._new_keys(count)
        with self.cpu.call():
            next(self._turns).report(keys)
        self.records += count

    def replace(self, count: int) -> None:
        """What a full pool reports."""
        member, keys = next(self._turns), self._new_keys(count)
        evicted = member.take_oldest(count)
        with self.cpu.call():
            member.report(keys, evicted)

    def query(self, count: int) -> None:
        asker, owner = next(self._turns), next(self._turns)
        batch = owner.held[self._random.integers(len(owner.held))]
        keys = batch[self._random.integers(max(1, len(batch) - count)) :][:count]
        if len(keys) < count:
            keys = np.concatenate([keys, *itertools.islice(owner.held, count)])[:count]
        with self.cpu.call():
            masks = np.frombuffer(asker.ask(pb.Request(query=keys.tobytes())).owner_masks, np.uint64)
        owners = np.bitwise_count(masks).reshape(count, -1).sum(1)
        require((owners == 1).all(), "The metaserver named wrong owners.")

    def check_records(self) -> None:
        listed = self.process.get("/v1/redundancy")["ownerRecords"]
        require(listed == self.records, f"The metaserver has {listed} records, not {self.records}.")

    def _new_keys(self, count: int) -> Keys:
        return self._random.integers(1 << 64, size=(count, 2), dtype=np.uint64)


@contextmanager
def loaded_metaserver(size: int) -> Iterator[LoadedMetaserver]:
    members: list[SyntheticMember] = []
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(deadlines.MEMBER_HEARTBEAT / 4):
            for member in members:
                if time.monotonic() - member.heard_at > deadlines.MEMBER_HEARTBEAT:
                    member.ask(pb.Request())

    with Fleet() as fleet, ExitStack() as streams:
        metaserver = fleet.metaserver()
        fleet.wait_ready()
        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            for number in range(size):
                members.append(streams.enter_context(closing(SyntheticMember(metaserver.listen, number))))
            yield LoadedMetaserver(metaserver, members)
        finally:
            ended.set()
            heart.join()
