"""A pool file of each released format opens whole."""

import gzip
from pathlib import Path

import pytest

import kvpool
from harness.support import bytes_of, hashes_of


@pytest.mark.parametrize("version", [1])
def test_a_stored_pool_opens_whole(fleet, version):
    sidecar = fleet.sidecar(size="16Ki", start=False)
    sidecar.pool_dir.mkdir()
    stored = Path(__file__).with_name("formats") / f"pool-v{version}.gz"
    (sidecar.pool_dir / "pool").write_bytes(gzip.decompress(stored.read_bytes()))
    hashes, out = hashes_of("stored", 5), bytearray(5 * 256)

    sidecar.start()
    fleet.wait_ready()

    classes = sidecar.get("/v1/classes")["classes"]
    assert (classes["retained"]["blocks"], classes["reclaimable"]["blocks"]) == (3, 2)
    with kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=256) as pool:
        assert pool.load(hashes, out) == 5
    assert out == bytes_of(hashes, 256).tobytes()
