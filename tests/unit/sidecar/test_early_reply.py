"""A commit is answered before its bookkeeping, but never before its blocks would outlive a kill."""

import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from kvpool.protocol import messages
from kvpool.protocol.layout import SlotTable
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.checkpoints import Checkpoints
from kvpool_sidecar.cache.leases import Leases
from kvpool_sidecar.engines.calls import EngineCalls
from kvpool_sidecar.engines.server import _Connection
from tests.unit.nodes import keys


@pytest.mark.parametrize("prepared", [False, True])
def test_a_daemon_that_dies_at_the_reply_finds_the_blocks_again(prepared):
    table, tables_at_reply = SlotTable.in_memory(8), {}
    pool = BlockPool(table)
    write = pool.reserve(keys(1, 2, 3))
    if prepared:
        pool.prepare(write)
    assert not BlockPool(SlotTable(*map(np.copy, table))).has(keys(1, 2, 3)).any()

    pool.commit(write, lambda stored: tables_at_reply.update({stored: SlotTable(*map(np.copy, table))}))

    assert list(tables_at_reply) == [3]
    assert BlockPool(tables_at_reply[3]).has(keys(1, 2, 3)).all()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_commit_is_answered_once_and_never_waits_under_the_lock(has_room):
    store, pool, replies = SimpleNamespace(lock=threading.Lock()), BlockPool(SlotTable.in_memory(8)), []

    def send(call, reply):
        assert not store.lock.locked()
        replies.append(reply)

    def send_without_waiting(call, reply):
        replies.extend([reply] * has_room)
        return has_room

    line = SimpleNamespace(send=send, send_without_waiting=send_without_waiting)
    calls = EngineCalls("e", line, store=store, leases=Leases(pool, Checkpoints(pool)), membership=None, fetcher=None)
    calls.handle(1, messages.Reserve(keys(1, 2).tobytes(), None))

    calls.handle(2, messages.Commit(1))

    assert replies[1:] == [messages.Counted(2)]


def test_a_full_socket_takes_no_part_of_an_early_reply():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        connection, sent = _Connection(ours, None, None), 0
        while connection.send_without_waiting(1, messages.Counted(2)):
            sent += 1
        ours.close()

        assert theirs.makefile("rb").read() == messages.frame(1, messages.Counted(2)) * sent
