"""Daemons and clients of the released commit, beside today's."""

import os
import subprocess
import sys
from contextlib import closing
from unittest import mock

from harness.released import released_packages
from harness.support import eventually, metric
from tests.live.faults.parts import SIZE, SLOTS, Engine, agent_of, classes, leased

# Saves or loads the named chain, with whichever client PYTHONPATH has, and prints how many blocks it did.
CLIENT = """
import hashlib, sys, kvpool
socket, call, name = sys.argv[1:]
hashes = [hashlib.sha256(f"{name} {number}".encode()).digest() for number in range(3)]
content, out = b"".join(each * 128 for each in hashes), bytearray(3 * 4096)
with kvpool.connect(socket, fingerprint="model", block_bytes=4096) as pool:
    if call == "save":
        print(pool.save(hashes, content))
    else:
        print(count := pool.load(hashes, out))
        assert out[: count * 4096] == content[: count * 4096]
"""


def client(packages, sidecar, call, name):
    command = [sys.executable, "-c", CLIENT, sidecar.socket, call, name]
    return subprocess.run(command, env={"PYTHONPATH": packages}, capture_output=True, text=True, check=False)


def blocks(*arguments):
    run = client(*arguments)
    assert run.returncode == 0, run.stderr
    return int(run.stdout)


def test_each_release_shares_within_itself_and_is_untouched_by_the_other(fleet, tmp_path):
    (fleet.folder / "token").write_text("s3cret")
    token = ("--token-file", str(fleet.folder / "token"))
    metaserver = fleet.metaserver("--owner-threshold", "2", *token)
    old = released_packages(tmp_path)
    with mock.patch.dict(os.environ, PYTHONPATH=old):
        released = [fleet.sidecar(*token) for _ in range(2)]
    current = [fleet.sidecar(*token) for _ in range(2)]
    fleet.wait_ready()
    has_own_port = [any(not each.raddr for each in agent_of(s).net_connections("tcp")) for s in fleet.sidecars]
    assert has_own_port == [True, True, False, False]

    for release, sidecar, own in ((old, released[0], "old"), ("", current[0], "new")):
        assert blocks(release, sidecar, "save", own) == blocks(release, sidecar, "save", "both") == 3
    eventually(lambda: metaserver.get("/v1/redundancy")["blocks"] == 12)

    assert blocks("", current[1], "load", "old") == blocks(old, released[1], "load", "new") == 0
    for release, sidecar, own in ((old, released[1], "old"), ("", current[1], "new")):
        assert blocks(release, sidecar, "load", own) == blocks(release, sidecar, "load", "both") == 3

    assert classes(released[0]) == classes(current[0]) == (6, 0)  # a copy out of reach makes none a spare
    assert len(metaserver.get("/v1/members")) == 4
    for sidecar in fleet.sidecars:
        status = sidecar.get("/v1/status")
        assert (status["unreachablePeers"], status["notices"]) == ([], {})
        assert metric(sidecar, "kvpool_failed_fetches_total") == 0
        assert [line for line in sidecar.log().splitlines() if "WARNING" in line and "metaserver" not in line] == []


# `stop` gives up long before this, so a sidecar that waited for its time to run out would have no status.
PATIENT = ("--hand-over-seconds", "600")


def test_a_released_sidecar_neither_gives_nor_takes(fleet, tmp_path):
    metaserver, old = fleet.metaserver(), released_packages(tmp_path)
    with mock.patch.dict(os.environ, PYTHONPATH=old):
        leaving, staying = fleet.sidecar(), fleet.sidecar()
    first, last = (fleet.sidecar("--open-nixl", *PATIENT) for _ in range(2))  # like theirs, their ports have no gate
    fleet.wait_ready()
    assert blocks(old, leaving, "save", "old") == blocks("", first, "save", "new") == 3
    assert blocks(old, staying, "save", "its own") == 3

    assert leaving.stop() == 0
    assert [classes(sidecar) for sidecar in (staying, first, last)] == [(3, 0), (3, 0), (0, 0)]
    assert first.stop() == last.stop() == 0

    assert classes(staying) == (3, 0)
    assert [(each["handedOver"], each["lost"], each["cause"]) for each in metaserver.get("/v1/hand-overs")] == [
        (3, 0, ""),
        (0, 3, "noTaker"),
    ]
    assert "Cannot hand blocks over" not in first.log() + last.log()


def test_under_the_released_metaserver_a_sidecar_leaves_at_once_and_says_what_it_lost(fleet, tmp_path):
    with mock.patch.dict(os.environ, PYTHONPATH=released_packages(tmp_path)):
        fleet.metaserver()
    leaving, staying = fleet.sidecar(*PATIENT), fleet.sidecar()
    eventually(lambda: leaving.is_ready() and staying.is_ready(), 120)
    assert blocks("", leaving, "save", "new") == 3

    assert leaving.stop() == 0

    assert "and lost 3 blocks" in leaving.log()
    assert classes(staying) == (0, 0)


def test_a_client_and_a_sidecar_of_different_releases_say_so(fleet, tmp_path):
    """Each release knows a writer's death in its own way, so the other's could lose a slot that it is writing."""
    old = released_packages(tmp_path)
    with mock.patch.dict(os.environ, PYTHONPATH=old):
        released = fleet.sidecar()
    current = fleet.sidecar()
    fleet.wait_ready()

    for release, sidecar in ((old, current), ("", released)):
        assert "different releases" in client(release, sidecar, "save", "a").stderr
        assert sidecar.get("/v1/stats")["saved"] == 0


# Holds a write lease on 2 slots until its input ends.
WRITER = """
import sys, numpy
from kvpool._session import Session
from kvpool._wire import Identity
session = Session(sys.argv[1], engine="engine", identity=Identity("model", 4096), deadline=30)
print(len(session.reserve(numpy.array([[1, 2], [3, 4]], numpy.uint64)).slots), flush=True)
sys.stdin.read()
"""


def test_a_released_engine_keeps_the_slots_that_it_is_writing_when_its_sidecar_is_upgraded(fleet, tmp_path):
    old = released_packages(tmp_path)
    with mock.patch.dict(os.environ, PYTHONPATH=old):
        sidecar = fleet.sidecar(size=SIZE)
    fleet.wait_ready()
    command, pipes = [sys.executable, "-c", WRITER, sidecar.socket], subprocess.PIPE
    with subprocess.Popen(command, env={"PYTHONPATH": old}, stdin=pipes, stdout=pipes) as writer:
        assert writer.stdout.readline() == b"2\n"
        sidecar.stop()
        sidecar.start()
        fleet.wait_ready()

        with closing(Engine(sidecar.socket)) as engine:
            assert engine.churn() == SLOTS - 2

    eventually(lambda: leased(sidecar) == 0)
