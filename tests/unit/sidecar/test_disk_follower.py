"""What the sidecar tells an engine that follows its disk. tests/disk has both sides together."""

import queue
from contextlib import closing

import numpy as np
import pytest

from harness.support import eventually
from kvpool.protocol.keys import NO_KEYS
from kvpool.protocol.messages import DISK_KEYS
from kvpool_sidecar.cache.disk_journal import DiskJournal
from kvpool_sidecar.disk.store import DiskStore
from kvpool_sidecar.engines.disk_follower import DiskFollower
from kvpool_sidecar.local_pool import LocalPool

KEYS = np.arange(2 << 16, dtype=np.uint64).reshape(-1, 2)


def test_a_journal_gives_its_keys_in_pieces_and_has_a_gap_at_first():
    journal = DiskJournal()

    journal.follow([KEYS[:3], KEYS[3:5]])

    (first, has_gap), (second, has_another) = journal.take(2), journal.take(8)
    assert (first.tolist(), second.tolist()) == (KEYS[:2].tolist(), KEYS[2:5].tolist())
    assert (has_gap, has_another, journal.backlog) == (True, False, 0)


@pytest.mark.parametrize("change", [range(8), KEYS], ids=["adopted rows", "too many keys"])
def test_a_journal_has_a_gap_in_place_of_what_it_does_not_list(change):
    journal = DiskJournal()
    journal.take(1)

    journal.follow([KEYS[:1], change])

    assert journal.backlog == 0
    assert journal.take(1)[1]


def test_a_call_waits_for_the_index_on_another_thread_and_more_calls_are_refused():
    store, replies = DiskStore(LocalPool()), queue.SimpleQueue()
    with store._lock:
        follower = DiskFollower(store, lambda call, reply: replies.put(call))
        with pytest.raises(ValueError, match="at most"):
            follower.ask(1, KEYS[: DISK_KEYS + 1])
        follower.ask(2, NO_KEYS)
        with pytest.raises(ValueError, match="one call at a time"):
            follower.ask(3, NO_KEYS)

    with closing(follower):
        assert replies.get(timeout=30) == 2
    eventually(lambda: not store._journals)


def test_a_reset_is_told_as_a_gap_even_if_the_disk_never_gets_to_drop_its_blocks(monkeypatch):
    replies, gaps = queue.SimpleQueue(), []
    with closing(DiskFollower(DiskStore(LocalPool()), lambda call, reply: replies.put(reply))) as follower:
        for is_current in (True, True, False, False):
            monkeypatch.setattr(DiskStore, "is_current", is_current)
            follower.ask(1, NO_KEYS)
            gaps.append(replies.get(timeout=30).has_gap)

    assert gaps == [True, False, True, False]
