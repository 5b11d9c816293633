"""The thread that announces blocks, against a sidecar with a disk. tests/engine has it in a real engine."""

import threading
from contextlib import closing

import pytest

from harness.support import eventually, hashes_of
from kvpool.engine.events import thread
from kvpool.protocol import deadlines
from kvpool.protocol.messages import Checkpoint
from kvpool.session.session import Session
from tests.disk.pods import LENGTH, ROWS, SLOTS, Pod
from tests.live.faults.parts import frozen, keys_of
from tests.live.test_router_events import Announcing

TEXT = set(hashes_of("text", LENGTH))


class AnnouncingPod(Announcing):
    def __init__(self, pod):
        pod.engine.close()
        super().__init__(pod.sidecar)
        self.pod = Pod(pod.sidecar, self.session)
        self.open()

    def use(self, name, count=LENGTH):
        super().use(name, count)
        self.session.sync_directory()

    def expect(self, *, memory=(), disk=()):
        eventually(lambda: (self.knows(), self.on_disk) == (set(memory), set(disk)))

    def put_on_disk(self):
        self.use("text")
        self.expect(memory=TEXT)
        self.pod.push_out()
        self.expect(disk=TEXT)


@pytest.fixture
def engine(pods):
    with closing(AnnouncingPod(pods.start())) as engine:
        yield engine


def test_a_prompt_is_announced_from_when_the_disk_gets_it_until_the_disk_drops_it(engine):
    engine.put_on_disk()

    assert engine.pod.load(engine.keys("text", LENGTH)) == LENGTH
    engine.expect(memory=TEXT, disk=TEXT)

    for _ in range(ROWS // SLOTS + 2):
        engine.pod.push_out()
    engine.expect()


def test_resets_and_the_withdrawal_of_a_checkpoint_remove_it(pods, engine):
    sibling = pods.attach(engine.pod.sidecar)
    for reset in (lambda: engine.pod.sidecar.post("/v1/reset"), sibling.reset, engine.session.reset):
        engine.put_on_disk()
        reset()
        engine.expect()

    for position, name in enumerate(("earlier", "later")):
        engine.describe(name, 1)
        engine.session.commit(engine.session.reserve(engine.keys(name, 1), Checkpoint("request", 0, position, keep=1)))
        engine.pod.push_out()
        engine.expect(disk=hashes_of(name, 1))


def test_it_is_removed_while_the_sidecar_is_away_and_an_earlier_pods_blocks_wait_for_a_request(pods, engine):
    engine.put_on_disk()
    assert engine.pod.sidecar.stop(40) == 0
    engine.expect()
    engine.pod.sidecar.start()
    engine.expect(disk=TEXT)
    engine.pod.stop()

    with closing(AnnouncingPod(pods.start())) as successor:
        successor.use("other")
        eventually(lambda: successor.pod.disk["blocks"] >= LENGTH)
        successor.expect(memory=hashes_of("other", LENGTH))
        successor.describe("text", LENGTH)
        successor.expect(memory=hashes_of("other", LENGTH), disk=TEXT)


def test_beyond_the_limit_the_oldest_are_removed(engine, monkeypatch):
    monkeypatch.setattr(thread, "_DISK_TOKENS", LENGTH)
    engine.put_on_disk()

    engine.use("later")
    engine.pod.push_out()

    engine.expect(disk=hashes_of("later", LENGTH))
    assert engine.pod.load(engine.keys("text", LENGTH)) == LENGTH


def test_an_answer_that_does_not_come_holds_up_no_round_and_cuts_no_connection(engine, monkeypatch):
    engine.put_on_disk()
    link, probed = engine.session.attachment.connection, threading.Event()
    monkeypatch.setattr(deadlines, "REMOTE_CALL", 0.3)
    monkeypatch.setattr(engine.session.attachment, "_probe", lambda connection: probed.set())  # which would cut it
    assert probed.wait(30)
    engine.use("later")

    with frozen(engine.pod.sidecar.daemon_pid()):
        assert engine.knows() == set(hashes_of("later", LENGTH))
        assert engine.session.follow_disk(keys_of("any", 1)).result() is None
        engine.expect(memory=hashes_of("later", LENGTH), disk=TEXT)

    engine.pod.push_out()
    engine.expect(disk=TEXT | set(hashes_of("later", LENGTH)))
    assert engine.session.attachment.connection is link


def test_a_pod_without_a_disk_is_asked_nothing(pods, monkeypatch):
    monkeypatch.delattr(Session, "follow_disk")

    with closing(AnnouncingPod(pods.start(rows=0))) as engine:
        engine.use("text")
        engine.expect(memory=TEXT)
        engine.pod.push_out()
        engine.expect()
