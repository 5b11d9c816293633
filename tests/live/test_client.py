"""The public client against a live sidecar. These also run on Python 3.14."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import kvpool
from harness.support import bytes_of, eventually, hashes_of
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet

BLOCK = 4096
SLOTS = 64


@pytest.fixture(scope="module")
def sidecar():
    with Fleet() as fleet:
        sidecar = fleet.sidecar(size=size_for(SLOTS, BLOCK))
        fleet.wait_ready()
        yield sidecar


@pytest.fixture
def pool(sidecar):
    sidecar.post("/v1/reset")
    with kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=BLOCK) as pool:
        yield pool


def save(pool, hashes):
    return pool.save(hashes, bytes_of(hashes, BLOCK))


def load(pool, hashes):
    """Return the count, once the loaded blocks are seen to be right and the rest untouched."""
    out = bytearray(b"\xee" * (len(hashes) * BLOCK))
    count = pool.load(hashes, out)
    assert out == bytes_of(hashes[:count], BLOCK).tobytes().ljust(len(out), b"\xee")
    return count


def test_connect_is_the_whole_api():
    assert kvpool.__all__ == ["connect"]


def test_a_load_gives_the_leading_blocks_that_were_saved(pool):
    hashes = hashes_of("a", 10)

    assert load(pool, hashes) == 0
    assert save(pool, hashes[:4]) == 4
    assert save(pool, hashes[5:]) == 5
    assert load(pool, hashes) == 4
    assert save(pool, hashes) == 10
    assert load(pool, hashes) == 10


@pytest.mark.parametrize("granted", [0, 1, 4])
@pytest.mark.parametrize("named", ["a", "another prompt"])
def test_a_part_that_was_copied_early_counts_only_as_far_as_the_grant_confirms_it(pool, named, granted, monkeypatch):
    hashes, out = hashes_of("a", 4), bytearray(4 * BLOCK)
    save(pool, hashes_of(named, 2))
    part = pool._session.lease_for_read(pool._keys(hashes_of(named, 2)))
    pool._session.release(part, hit=False)
    save(pool, hashes)
    grant = pool._session.lease_for_read(pool._keys(hashes[:granted]))
    fetching = SimpleNamespace(parts=lambda: [part], result=lambda: grant)
    monkeypatch.setattr(pool._session, "fetch", lambda keys, **options: fetching)

    assert pool.load(hashes, out) == granted

    assert out == bytes_of(hashes[:granted], BLOCK).tobytes().ljust(len(out), b"\0")


def test_no_blocks_is_no_error(pool):
    assert (pool.save([], b""), pool.load([], bytearray()), pool.demote([])) == (0, 0, None)


def test_a_chain_longer_than_the_pool_keeps_its_head(pool, sidecar):
    hashes, before = hashes_of("long", SLOTS + 5), sidecar.get("/v1/stats")

    assert save(pool, hashes) == load(pool, hashes) == SLOTS
    assert sidecar.get("/v1/stats")["droppedSaves"] - before["droppedSaves"] == 5


def test_demoted_blocks_are_evicted_before_older_ones(pool, sidecar):
    old, sent = hashes_of("old", SLOTS // 2), hashes_of("sent", SLOTS // 2)
    save(pool, old), save(pool, sent)

    pool.demote([*hashes_of("absent", 1), *sent])
    assert sidecar.get("/v1/classes")["classes"]["reclaimable"]["blocks"] == len(sent)

    save(pool, hashes_of("new", SLOTS // 2))
    assert (load(pool, old), load(pool, sent)) == (len(old), 0)


def test_only_equal_fingerprints_share(pool, sidecar):
    hashes = hashes_of("a", 3)
    save(pool, hashes)

    for fingerprint, count in [("model", 3), ("model ", 0), ("模型", 0)]:
        with kvpool.connect(sidecar.socket, fingerprint=fingerprint, block_bytes=BLOCK) as other:
            assert load(other, hashes) == count


def test_every_byte_of_a_long_hash_counts(pool):
    save(pool, [bytes(40) + b"a"])

    assert [load(pool, [bytes(40) + tail]) for tail in (b"a", b"b", b"a\0")] == [1, 0, 0]


def test_any_contiguous_buffer_will_do(pool):
    hashes = tuple(hashes_of("a", 2))
    data = np.arange(BLOCK, dtype=np.float16).reshape(2, 4, -1)
    out = np.zeros(BLOCK // 2, np.float32)

    assert pool.save(hashes, data) == pool.load(hashes, memoryview(out)) == 2
    assert out.tobytes() == data.tobytes()


def test_threads_may_share_a_pool_under_eviction(pool):
    def work(thread):
        chains = [hashes_of(f"{thread % 2}/{turn % 7}", 6) for turn in range(30)]
        return sum(save(pool, chain) and load(pool, chain) for chain in chains)

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(6)))


@pytest.mark.parametrize(
    ("hashes", "buffer", "error", "cause"),
    [
        ([b"short"], bytearray(BLOCK), ValueError, "16 bytes or more"),
        ([bytes(16), bytes(17)], bytearray(2 * BLOCK), ValueError, "one length"),
        ([bytes(16)] * 2, bytearray(2 * BLOCK), ValueError, "distinct"),
        (["a" * 16], bytearray(BLOCK), TypeError, "sequence of bytes"),
        (bytes(16), bytearray(BLOCK), TypeError, "sequence of bytes"),
        ({bytes(16)}, bytearray(BLOCK), TypeError, "sequence of bytes"),
        ([bytes(16)] * (2**18 + 1), bytearray(), ValueError, "limit is 262144"),
        ([bytes(16)], bytearray(BLOCK + 1), ValueError, "4097 bytes"),
        ([bytes(16)], np.zeros(2 * BLOCK, np.uint8)[::2], ValueError, "contiguous"),
        ([bytes(16)], [0] * BLOCK, TypeError, "bytes-like"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments_raise_and_store_nothing(pool, sidecar, hashes, buffer, error, cause):
    for call in (pool.save, pool.load):
        with pytest.raises(error, match=cause):
            call(hashes, buffer)

    assert sidecar.get("/v1/classes")["freeBlocks"] == SLOTS


def test_a_read_only_target_and_a_closed_pool_raise(pool):
    with pytest.raises(TypeError, match="read-only"):
        pool.load([bytes(16)], bytes(BLOCK))

    pool.close()
    with pytest.raises(ValueError, match="closed"):
        save(pool, [bytes(16)])


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"block_bytes": 0}, ValueError),
        ({"block_bytes": 4096.0}, TypeError),
        ({"block_bytes": True}, TypeError),
        ({"fingerprint": ""}, ValueError),
        ({"fingerprint": b"model"}, TypeError),
        ({"socket_path": "/" + "x" * 200}, ValueError),
    ],
)
def test_wrong_arguments_to_connect_raise_even_with_no_sidecar(arguments, error, tmp_path):
    with pytest.raises(error):
        kvpool.connect(**{"socket_path": tmp_path / "none", "fingerprint": "m", "block_bytes": BLOCK} | arguments)


def test_another_block_size_is_refused_only_while_an_engine_is_attached(pool, sidecar):
    hashes = hashes_of("a", 3)
    save(pool, hashes)

    with pytest.raises(ValueError, match="blocks of 4096 bytes while another engine is attached"):
        kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=2 * BLOCK)
    assert load(pool, hashes) == 3

    pool.close()
    with kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=2 * BLOCK) as larger:
        assert larger.save(hashes, bytes(6 * BLOCK)) == 3
        assert sidecar.get("/v1/classes")["blockBytes"] == 2 * BLOCK


def test_a_block_larger_than_the_pool_is_refused_and_loses_nothing(pool, sidecar):
    save(pool, hashes_of("a", 3))
    pool.close()

    with pytest.raises(ValueError, match=r"does not fit .* Raise the pool's size"):
        kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=1 << 30)

    assert sidecar.get("/v1/classes")["classes"]["retained"]["blocks"] == 3


def test_an_absent_sidecar_means_misses_until_it_starts(fleet):
    sidecar, hashes = fleet.sidecar(size="1Mi", start=False), hashes_of("a", 3)

    with kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=BLOCK) as pool:
        assert (save(pool, hashes), load(pool, hashes), pool.demote(hashes)) == (0, 0, None)
        sidecar.start()
        eventually(lambda: save(pool, hashes), seconds=90)
        assert load(pool, hashes) == 3


def test_another_process_loads_with_numpy_and_msgspec_alone(pool, sidecar):
    save(pool, [bytes(16)])
    program = f"""
import sys
before = set(sys.modules)
import kvpool
with kvpool.connect({sidecar.socket!r}, fingerprint="model", block_bytes={BLOCK}) as pool:
    print(pool.load([bytes(16)], bytearray({BLOCK})))
print(*sorted({{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names))
"""

    loaded, *imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert loaded == "1"
    assert {name for name in imported if not name.startswith("_")} - {"typing_extensions"} == {
        "kvpool",
        "msgspec",
        "numpy",
    }
