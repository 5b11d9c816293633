"""A real metaserver that is paused or has too much to do, and the sidecars' real side of it."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench.usage import CpuMeter
from harness.support import eventually
from kvpool.protocol import deadlines
from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.proto.directory_pb2_grpc import DirectoryStub
from kvpool_common.serving.rpc import open_channel
from tests.live.light_sidecars import are_all_listed, light_sidecars


def test_members_keep_their_streams_through_a_pause(fleet):
    metaserver = fleet.metaserver()
    with light_sidecars(metaserver, 2, blocks=16) as (asker, owner):
        eventually(lambda: are_all_listed(metaserver, [asker, owner]))

        os.kill(metaserver.pid, signal.SIGSTOP)
        flushed = []
        assert asker.reporter.flush(flushed.append)
        eventually(lambda: flushed and not asker.directory.joined and not owner.directory.joined)
        assert flushed == [False]
        os.kill(metaserver.pid, signal.SIGCONT)

        assert eventually(lambda: asker.directory.owners(owner.keys)).masks.all()
        assert [line.split()[-1] for line in metaserver.log().splitlines() if "Member" in line] == ["joined."] * 2


def test_a_stream_that_has_ended_makes_room_for_another(fleet):
    metaserver, hello = fleet.metaserver(), pb.Request(hello=pb.Hello(address="127.0.0.1:1"))
    fleet.wait_ready()

    with open_channel(metaserver.listen) as channel:
        for _ in range(MAX_MEMBERS + 100):
            assert len(list(DirectoryStub(channel).Join(iter([hello]), timeout=30))) == 1

    assert metaserver.stop() == 0


def test_at_three_times_the_load_that_it_can_carry_it_answers_some_queries_in_time_and_drops_no_member(fleet):
    """The metaserver is throttled, as by a CPU limit, so that one machine can offer it that much."""
    metaserver, share, seconds = fleet.metaserver(), 0.1, 2 * deadlines.DIRECTORY_ANSWER
    cpu, ended = CpuMeter(metaserver.pid), threading.Event()

    def throttle():
        start, before = time.monotonic(), cpu.seconds()
        while not ended.wait(0.01):
            has_had_its_share = cpu.seconds() - before > share * (time.monotonic() - start)
            os.kill(metaserver.pid, signal.SIGSTOP if has_had_its_share else signal.SIGCONT)
        os.kill(metaserver.pid, signal.SIGCONT)

    with light_sidecars(metaserver, 9, blocks=8192) as sidecars, ThreadPoolExecutor(128) as threads:
        eventually(lambda: are_all_listed(metaserver, sidecars))
        keys = np.tile(sidecars[-1].keys, (4, 1))

        def finds_owners(turn):
            owners = sidecars[turn % 8].directory.owners(keys)
            return owners is not None and owners.masks.all()

        before = cpu.seconds()
        assert all(map(finds_owners, range(40)))
        carried = share / ((cpu.seconds() - before) / 40)  # queries a second
        throttling, start, queries = threads.submit(throttle), time.monotonic(), []
        try:
            for turn in range(int(3 * carried * seconds)):
                time.sleep(max(0, start + turn / (3 * carried) - time.monotonic()))
                queries.append(threads.submit(finds_owners, turn))
            in_time = [query.result() for query in queries]
        finally:
            ended.set()
            throttling.result()

        assert any(in_time[len(in_time) // 2 :])  # a queue that only grows would have none by then
        assert not all(in_time)
        eventually(lambda: are_all_listed(metaserver, sidecars))
        assert [line.split()[-1] for line in metaserver.log().splitlines() if "Member" in line] == ["joined."] * 9
