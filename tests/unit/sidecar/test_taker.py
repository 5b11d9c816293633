"""A taker's own loads go before a hand-over, but cannot hold it up for ever."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest

from harness.support import eventually
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_sidecar.cache.offers import Offer
from kvpool_sidecar.counters import StatCounters
from kvpool_sidecar.fetch.chain import FetchRequest
from kvpool_sidecar.fetch.fetcher import Fetcher
from kvpool_sidecar.hand_over import taker as taker_module
from kvpool_sidecar.hand_over import wire
from tests.unit.nodes import keys
from tests.unit.sidecar.pools import BLOCK_BYTES, PATIENCE, ListedSource, SmallPool

OWN, OFFERED = 1, 2
OWN_SOURCE, GIVER = 0, 1


@pytest.fixture
def loading():
    """A taker whose engine waits for a load, until `own_read` gets its result."""
    pool, own_read = SmallPool(), Future()
    source = ListedSource({OWN}, outcome=lambda owner, blocks: owner == GIVER or own_read.result(2 * PATIENCE))
    fetcher = Fetcher(pool, source, StatCounters())
    assert fetcher.fetch(FetchRequest(pool.header.pool_id, keys(OWN), lambda arrived: None), then=lambda: None)
    eventually(lambda: source.reads)
    engines = SimpleNamespace(prepare_to_take=lambda *_, carve: pool.header.size, identity=None)
    peers = SimpleNamespace(can_read=True, read=lambda _, piece: source.locate(piece.keys).read(GIVER, piece))
    taker = taker_module.Taker(pool, engines, peers, fetcher, reporter=None)
    yield SimpleNamespace(taker=taker, pool=pool, source=source, own_read=own_read)
    if not own_read.done():
        own_read.set_result(False)


def offer():
    now = np.ones(1, np.int64)
    blocks = wire.pack_offer(Offer(keys(OFFERED), now, now, np.ones(1, bool)), ahead=0)
    return pb.TakeOverRequest(address="127.0.0.1:7471", block_bytes=BLOCK_BYTES, offer=blocks)


def test_a_piece_is_read_only_once_the_takers_own_load_has_ended(loading, monkeypatch):
    monkeypatch.setattr(taker_module, "OWN_LOADS_SECONDS", PATIENCE)

    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(loading.taker.answer, offer())
        wait([answer], timeout=0.3)
        reads_meanwhile = list(loading.source.reads)
        loading.own_read.set_result(True)

    assert reads_meanwhile == [(OWN_SOURCE, [OWN])]
    assert (answer.result().moved, loading.pool.resident) == (1, {OWN, OFFERED})


def test_a_load_that_does_not_end_only_delays_a_piece(loading):
    answer = loading.taker.answer(offer())

    assert (answer.moved, loading.pool.resident) == (1, {OFFERED})
