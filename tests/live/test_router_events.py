"""The thread that announces blocks, against a real sidecar. tests/engine has it in real engines."""

import uuid
import weakref
from contextlib import closing

import pytest

from harness.support import eventually, hashes_of
from kvpool.engine.events import thread
from kvpool.engine.events.announcer import Announcer
from kvpool.engine.events.blocks import Medium, Removed, Run
from kvpool.engine.events.stream import Stream
from kvpool.engine.events.thread import EventThread
from kvpool.engine.scheduler.manager import PoolManager
from kvpool.engine.scheduler.saves import SaveQueue
from kvpool.engine.scheduler.view import CacheGroup, block_key
from kvpool.protocol.layout import size_for
from kvpool.protocol.messages import Identity
from tests.live.faults.parts import BLOCK, FINGERPRINT, SIZE, Engine


class Announcing:
    """An engine's parts, and the router that hears them."""

    def __init__(self, sidecar):
        self.known, self.on_disk, self.clears = set(), set(), 0
        self.session = Engine(sidecar.socket)
        self.manager = PoolManager(SaveQueue(ranks=1, next_job=int, clock=float), float)
        self.thread = EventThread(self.manager, CacheGroup(0, block_tokens=1), Stream(self))

    def open(self):
        eventually(lambda: self.session.attachment.connection)
        self.manager.open(self.session, Identity(FINGERPRINT, BLOCK))

    def close(self):
        self.thread.stop()
        self.session.close()

    def describe(self, name, count):
        self.thread.describe(Run(None, hashes_of(name, count), [0] * count, [None] * count, None))

    def keys(self, name, count):
        return self.manager.pool.maker.derive_each([block_key(each, 0) for each in hashes_of(name, count)])

    def use(self, name, count):
        self.describe(name, count)
        assert self.session.save(self.keys(name, count)) == count

    def knows(self):
        self.thread.run_round()
        return self.known

    def publish_clear(self):
        self.known.clear()
        self.on_disk.clear()
        self.clears += 1

    def prepare(self, events):
        def publish():
            for event in events:
                known = self.on_disk if event.medium == Medium.DISK else self.known
                if isinstance(event, Removed):
                    assert known.issuperset(event.hashes)
                    known.difference_update(event.hashes)
                else:
                    assert known.isdisjoint(event.run.hashes)
                    assert event.run.parent in {None} | self.known | self.on_disk
                    known.update(event.run.hashes)

        return publish


@pytest.fixture
def sidecar(fleet):
    sidecar = fleet.sidecar(size=SIZE)
    fleet.wait_ready()
    return sidecar


@pytest.fixture
def engine(sidecar):
    with closing(Announcing(sidecar)) as engine:
        yield engine


def test_blocks_from_before_the_engine_attached_and_from_a_pool_of_another_size_are_right(sidecar, engine):
    engine.describe("early", 2)
    assert [engine.knows(), engine.knows()] == [set(), set()]
    engine.open()
    engine.session.save(engine.keys("early", 2))
    assert engine.knows() == set(hashes_of("early", 2))
    old_memory, old_link = weakref.ref(engine.session.attachment.mapping.memory), engine.session.attachment.connection

    sidecar.kill()
    (sidecar.pool_dir / "pool").unlink()
    sidecar.flags += ["--size", str(size_for(40, BLOCK))]
    sidecar.start()
    engine.session.wait_for_new_link(old_link)
    engine.use("large", 30)

    assert engine.knows() == set(hashes_of("large", 30))
    eventually(lambda: old_memory() is None)


def test_what_a_reset_leaves_for_another_rank_is_withdrawn_until_it_is_saved_anew(sidecar, engine):
    engine.open()
    with closing(Engine(sidecar.socket)) as sibling:
        engine.use("text", 4)
        assert engine.knows() == set(hashes_of("text", 4))

        engine.session.reset()
        assert engine.knows() == set()
        assert sibling.has(engine.keys("text", 4)) == [True] * 4

        engine.use("text", 2)
        assert engine.knows() == set(hashes_of("text", 2))


def test_a_short_break_sends_nothing(engine):
    engine.open()
    engine.use("text", 4)
    engine.knows()
    link = engine.session.attachment.connection

    link.cut()

    assert engine.knows() == set(hashes_of("text", 4))


def test_a_fault_in_the_thread_withdraws_all_and_spares_the_engine(engine, monkeypatch, caplog):
    engine.open()
    engine.use("text", 4)
    engine.thread.start()
    eventually(lambda: engine.known)

    monkeypatch.delattr(Announcer, "compare")

    eventually(lambda: not engine.known)
    assert "routers get no more events" in caplog.text
    engine.use(uuid.uuid4(), 4)
    assert not engine.thread._intake.take()


def test_a_clear_between_two_batches_is_followed_by_all_blocks_once(engine, monkeypatch):
    monkeypatch.setattr(thread, "_BATCH_EVENTS", 1)
    engine.open()
    for name in "abc":
        engine.use(name, 2)
    stream, prepare, batches = engine.thread._stream, engine.prepare, []

    def clear_before_the_second(events):
        batches.append(len(events))
        if len(batches) == 2:
            stream.send_engines(engine.publish_clear, clears=True)
        return prepare(events)

    engine.prepare = clear_before_the_second

    assert [len(engine.knows()), len(engine.knows())] == [0, 6]
    assert batches == [1] * 5
