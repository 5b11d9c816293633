"""The engines of a pod read a model's files once. Each call stands for an engine, since each takes its own lock."""

import fcntl
import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from kvpool.engine.digests import digest_file
from kvpool.engine.weights import shared_digests

TRUE = {"weights": hashlib.sha256(b"one").hexdigest()}
FALSE = {"weights": "0" * 64}


class Pod:
    def __init__(self, folder):
        self.folder, self.weights = folder, folder / "weights"
        self.weights.write_bytes(b"one")
        self.read = mock.Mock(side_effect=digest_file)

    def digests(self):
        return shared_digests.digest_files({"weights": self.weights}, str(self.folder / "socket"))

    def record_with(self, text):
        """Return the record as an engine that has ended would leave it."""
        self.digests()
        (record,) = self.folder.glob("socket.weights.*")
        record.unlink()
        record.touch(0o600)
        record.write_text(text)
        self.read.reset_mock()
        return record


@pytest.fixture
def pod(tmp_path, monkeypatch):
    pod = Pod(tmp_path)
    monkeypatch.setattr(shared_digests, "digest_file", pod.read)
    monkeypatch.setattr(shared_digests, "CLOCK_TICK_SECONDS", -1)
    monkeypatch.setattr(shared_digests, "POLL_SECONDS", 0.001)
    return pod


def test_eight_engines_that_start_together_read_once(pod):
    with ThreadPoolExecutor(8) as engines:
        assert list(engines.map(lambda _: pod.digests(), range(8))) == [TRUE] * 8

    assert pod.read.call_count == 1


def test_a_file_that_is_overwritten_with_its_size_and_date_is_read_again(pod):
    pod.digests()
    before = pod.weights.stat()
    while pod.weights.stat().st_ctime_ns == before.st_ctime_ns:
        pod.weights.write_bytes(b"two")
        os.utime(pod.weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert pod.digests() == {"weights": hashlib.sha256(b"two").hexdigest()}


def test_a_file_that_has_only_just_changed_gets_no_record(pod, monkeypatch):
    monkeypatch.setattr(shared_digests, "CLOCK_TICK_SECONDS", 3600)

    assert (pod.digests(), pod.digests(), pod.read.call_count) == (TRUE, TRUE, 2)


def test_the_record_of_an_engine_that_has_ended_is_not_trusted(pod):
    pod.record_with(json.dumps(FALSE) + " " * 100)

    assert (pod.digests(), pod.digests(), pod.read.call_count) == (TRUE, TRUE, 1)


def test_a_waiting_engine_takes_over_when_the_reader_dies(pod, monkeypatch):
    with pod.record_with('{"weights": "half writ').open() as reader:
        fcntl.flock(reader, fcntl.LOCK_EX)
        monkeypatch.setattr(shared_digests.time, "sleep", lambda _: reader.close())

        assert (pod.digests(), reader.closed) == (TRUE, True)

    assert (pod.digests(), pod.read.call_count) == (TRUE, 1)


def test_a_reader_that_fails_leaves_the_turn_to_the_next(pod):
    pod.read.side_effect = [OSError("The disk is gone."), TRUE["weights"]]
    with pytest.raises(OSError, match="disk is gone"):
        pod.digests()

    assert pod.digests() == TRUE


def test_a_frozen_reader_is_not_waited_for(pod, monkeypatch):
    monkeypatch.setattr(shared_digests, "SILENCE_SECONDS", 0)
    with pod.record_with("").open() as reader:
        fcntl.flock(reader, fcntl.LOCK_EX)

        assert pod.digests() == TRUE


def test_a_slow_reader_gives_signs_of_life(pod, monkeypatch):
    sign = threading.Event()
    monkeypatch.setattr(os, "utime", lambda _: sign.set())
    pod.read.side_effect = lambda path: sign.wait(30) and digest_file(path)

    assert pod.digests() == TRUE


@pytest.mark.parametrize(
    ("mode", "owner", "links", "trusted"),
    [(0o600, 0, 0, True), (0o600, 1, 0, False), (0o620, 0, 0, False), (0o602, 0, 0, False), (0o600, 0, 1, False)],
    ids=["an engine's own", "another user's", "open to a group", "open to all", "a link"],
)
def test_a_record_is_trusted_only_if_no_other_user_can_have_written_it(pod, monkeypatch, mode, owner, links, trusted):
    monkeypatch.setattr(os, "geteuid", mock.Mock(return_value=os.geteuid() + owner))
    record = pod.record_with(json.dumps(FALSE))
    record.chmod(mode)
    if links:
        os.link(record, pod.folder / "other name")

    with record.open() as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)

        assert pod.digests() == (FALSE if trusted else TRUE)


def test_without_the_sockets_folder_an_engine_reads_for_itself(pod):
    assert shared_digests.digest_files({"weights": pod.weights}, str(pod.folder / "missing/socket")) == TRUE
