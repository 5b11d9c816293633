"""Attaching and calling, on a real pool file and with no socket."""

import errno
import os
import threading
from types import SimpleNamespace

import pytest

from kvpool.protocol import messages
from kvpool_sidecar.cache.leases import Holder, HolderKind
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.directory.use_log import UseLog
from kvpool_sidecar.engines.calls import EngineCalls, Services
from kvpool_sidecar.engines.registry import EngineRegistry
from kvpool_sidecar.lifecycle import PoolLifecycle
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.storage.pool_file import PoolFile
from kvpool_sidecar.storage.writer_lock import open_as_writer
from tests.unit.nodes import keys
from tests.unit.sidecar.pools import PATIENCE

BLOCK = 4096


class Daemon:
    def __init__(self, file):
        self.file, self.pool, self.counters, self.fetches = file, LocalPool(), StatCounters(), []
        self.lifecycle = PoolLifecycle(file, self.pool, "/nowhere/socket")
        self.registry = EngineRegistry(self.lifecycle)
        directory = SimpleNamespace(joined=True, decode_share=None, uses=UseLog())
        self.services = Services(self.pool, self, directory, None, self.counters, None, None)
        assert self.lifecycle.allocate()

    def fetch(self, request, *, then):
        self.fetches.append((request, then))
        return True


class Engine:
    def __init__(self, daemon, name="engine", block_bytes=BLOCK, open_writes=(), *, abandoned=False):
        self.daemon, self.name, self.abandoned, self.calls, self.replies = daemon, name, abandoned, None, {}
        hello = messages.Attach(messages.PROTOCOL, name, messages.Identity("f", block_bytes), list(open_writes))
        self.refused = daemon.registry.attach(hello, self)

    def is_abandoned(self):
        return self.abandoned

    def is_retired(self):
        return self.calls.retired

    def admit(self, holder, index):
        self.calls = EngineCalls(holder, self.replies.__setitem__, self.daemon.services)

    def hang_up(self):
        self.calls.close()

    def detach(self):
        self.daemon.registry.detach(self.name, self)

    def call(self, number, request):
        self.calls.handle(number, request)
        return self.replies.pop(number, None)

    def reserve(self, lease, *blocks):
        granted = self.call(lease, messages.Reserve(keys(*blocks).tobytes(), None))
        return granted and messages.OpenWrite(lease, granted.pool_id, granted.slots)

    def save(self, *blocks):
        self.reserve(99, *blocks)
        return self.call(100, messages.Commit(99))


@pytest.fixture
def daemon(tmp_path):
    return Daemon(PoolFile(tmp_path, 1 << 20))


def test_another_block_size_is_refused_while_an_engine_is_attached_and_carves_the_pool_afterwards(daemon):
    first = Engine(daemon)
    assert "while another engine is attached" in Engine(daemon, "second", 2 * BLOCK).refused.reason
    assert daemon.registry.refusal

    first.detach()

    assert Engine(daemon, "second", 2 * BLOCK).refused is None
    assert daemon.pool.header.block_bytes == 2 * BLOCK


def test_a_detached_engines_write_lease_lasts_and_blocks_carving_until_its_last_process_is_dead(daemon):
    engine, rank = Engine(daemon), open_as_writer(daemon.file.fd, "engine")
    engine.reserve(1, 1)
    engine.detach()
    daemon.registry.end_dead_writes()
    assert daemon.pool.usage().leased == 1
    assert Engine(daemon, "second", 2 * BLOCK).refused.for_now

    os.close(rank)
    daemon.registry.end_dead_writes()

    assert daemon.pool.usage().leased == 0


def test_an_engine_that_attaches_again_keeps_only_the_writes_that_it_lists_and_its_old_connection_is_deaf(daemon):
    old, rank = Engine(daemon), open_as_writer(daemon.file.fd, "engine")
    listed, _ = old.reserve(1, 1), old.reserve(2, 2)

    new = Engine(daemon, open_writes=[listed])
    assert old.reserve(3, 3) is None
    old.detach()

    assert (daemon.registry.count, daemon.pool.usage().leased) == (1, 1)
    assert [new.call(9, messages.Commit(lease)).count for lease in (1, 2)] == [1, 0]
    os.close(rank)


def test_a_handshake_that_its_engine_gave_up_changes_nothing(daemon):
    engine = Engine(daemon)
    engine.reserve(1, 1)

    with pytest.raises(ConnectionAbortedError):
        Engine(daemon, abandoned=True)

    assert engine.call(2, messages.Commit(1)).count == 1


def test_an_earlier_daemons_open_writes_wait_for_their_living_writer_and_are_never_committed(daemon):
    engine, rank = Engine(daemon), open_as_writer(daemon.file.fd, "engine")
    engine.save(7)
    listed, _ = engine.reserve(1, 1), engine.reserve(2, 2)

    restarted = Daemon(daemon.file)
    assert (restarted.pool.usage().retained, restarted.pool.usage().leased) == (1, 2)
    engine = Engine(restarted, open_writes=[listed])
    assert restarted.pool.usage().leased == 1

    assert engine.call(3, messages.Commit(1)).count == 0
    assert restarted.pool.usage().leased == 0
    os.close(rank)


@pytest.mark.parametrize("step", ["storage.shared_index._memory_file", "cache.checkpoints.reserve_zeros"])
def test_a_carving_that_fails_leaves_none_in_service(daemon, monkeypatch, step):
    def out_of_descriptors(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    Engine(daemon).detach()
    monkeypatch.setattr(f"kvpool_sidecar.{step}", out_of_descriptors)
    with pytest.raises(OSError, match="Too many"):
        Engine(daemon, block_bytes=2 * BLOCK)
    monkeypatch.undo()
    assert daemon.pool.header is None

    assert Engine(daemon, block_bytes=2 * BLOCK).refused is None
    assert daemon.pool.header == daemon.file.header


def test_once_the_pool_is_closed_no_call_and_no_handshake_touches_its_file(daemon):
    engine = Engine(daemon)
    engine.reserve(1, 1)
    daemon.registry.close()
    closed = daemon.file.memory.tobytes()

    assert engine.call(2, messages.Commit(1)) is None
    assert engine.call(3, messages.GetPoolInfo()) is None  # the answer would confirm a reset
    assert not daemon.registry.reset_pool()
    engine.detach()
    daemon.registry.end_dead_writes()
    with pytest.raises(ConnectionAbortedError):
        Engine(daemon, block_bytes=2 * BLOCK)

    assert daemon.file.memory.tobytes() == closed


def test_a_reset_is_refused_until_the_pool_is_open_since_its_file_may_have_blocks(daemon):
    Engine(daemon).save(1)
    pool = LocalPool()
    lifecycle = PoolLifecycle(daemon.file, pool, "/nowhere/socket")
    registry = EngineRegistry(lifecycle)
    assert not registry.reset_pool()
    lifecycle.allocate()
    assert pool.usage().retained == 1

    assert registry.reset_pool()

    assert pool.usage().retained == 0


def test_the_pool_is_not_carved_while_a_writer_of_an_earlier_daemon_lives(daemon):
    engine, rank = Engine(daemon), open_as_writer(daemon.file.fd, "engine")
    listed = engine.reserve(1, 1)
    assert Engine(Daemon(daemon.file), "second", 2 * BLOCK).refused.for_now

    daemon.file.format()  # its write is now unknown to the table, and it cannot vouch for itself
    restarted = Daemon(daemon.file)
    assert Engine(restarted, open_writes=[listed]).refused.for_now

    assert Engine(restarted).refused is None
    os.close(rank)


def test_an_open_write_of_another_carving_holds_nothing_back(daemon):
    engine = Engine(daemon)
    stale = engine.reserve(1, 1)
    rank = open_as_writer(daemon.file.fd, "engine")

    Engine(daemon, open_writes=[messages.OpenWrite(1, stale.pool_id + 1, stale.slots)])

    assert daemon.pool.usage().leased == 0
    os.close(rank)


def test_a_fetchs_write_lease_is_never_taken_for_a_dead_engines(daemon):
    Engine(daemon)
    daemon.pool.write(Holder(daemon.pool.header.pool_id, HolderKind.FETCH, "1"), 1, keys(1))

    daemon.registry.end_dead_writes()

    assert daemon.pool.usage().leased == 1


def test_hanging_up_waits_for_a_call_that_has_begun(daemon):
    def hang_up_meanwhile(request, *, then):
        hanging_up.start()
        hanging_up.join(0.05)
        waited.append(hanging_up.is_alive())
        return False

    engine, waited = Engine(daemon), []
    hanging_up, daemon.fetch = threading.Thread(target=engine.hang_up), hang_up_meanwhile

    engine.call(1, messages.Load(keys(1).tobytes(), fetch=True))
    hanging_up.join(PATIENCE)

    assert waited == [True]


def test_a_load_is_answered_once_its_fetch_has_ended(daemon):
    engine = Engine(daemon)
    engine.save(1)
    assert engine.call(1, messages.Load(keys(1, 2).tobytes(), fetch=True)) is None
    [(_, then)] = daemon.fetches
    engine.save(2)

    then()

    assert engine.replies[1].count == daemon.pool.usage().leased == 2


@pytest.mark.parametrize("give_up", [Engine.detach, lambda engine: engine.call(0, messages.Release(1, False))])
def test_a_load_that_was_given_up_cancels_its_fetch_and_leaves_no_lease(daemon, give_up):
    engine = Engine(daemon)
    engine.save(1)
    engine.call(1, messages.Load(keys(1, 2).tobytes(), fetch=True))
    [(request, then)] = daemon.fetches

    give_up(engine)
    then()

    assert request.cancelled
    assert (engine.replies, daemon.pool.usage().leased) == ({}, 0)


def test_a_malformed_call_is_refused_and_counted(daemon):
    refused = Engine(daemon).call(1, messages.Reserve(keys(1, 1).tobytes(), None))

    assert "twice" in refused.reason
    assert daemon.counters[Stat.ENGINE_PROTOCOL_ERRORS] == 1


@pytest.mark.parametrize("end", [lambda engine: engine.call(0, messages.Reset()), Engine.hang_up])
def test_a_probe_ends_with_its_engine_or_a_reset(daemon, end):
    engine = Engine(daemon)
    engine.call(0, messages.Probe(keys(1).tobytes()))
    ((probe, _),) = daemon.fetches
    assert (probe.is_probe, probe.cancelled) == (True, False)

    end(engine)

    assert probe.cancelled


def test_engines_hear_how_many_they_are(daemon):
    first, _ = Engine(daemon, "first"), Engine(daemon, "second")

    assert first.call(1, messages.GetPoolInfo()).engines == 2
