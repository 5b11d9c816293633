"""A disk of each released format opens whole."""

import tarfile
from pathlib import Path

import pytest

import kvpool
from harness.support import bytes_of, eventually, hashes_of


@pytest.mark.parametrize("version", [1])
def test_a_stored_disk_opens_whole(fleet, tmp_path, version):
    """It was reset after the blocks named "void", whose files were then put back."""
    with tarfile.open(Path(__file__).with_name("formats") / f"disk-v{version}.tar.gz") as stored:
        stored.extractall(tmp_path, filter="data")
    (tmp_path / "token").write_text("sample")
    sidecar = fleet.sidecar("--disk-dir", str(tmp_path), "--disk-size", "1Mi", "--token-file", str(tmp_path / "token"))
    hashes, out = hashes_of("stored", 10), bytearray(10 * 256)
    fleet.wait_ready()

    with kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=256) as pool:
        eventually(lambda: sidecar.get("/v1/classes")["disk"]["blocks"] == 10)
        assert pool.load(hashes_of("void", 10), out) == 0
        assert pool.load(hashes, out) == 10
    assert out == bytes_of(hashes, 256).tobytes()
    assert sidecar.get("/v1/status")["notices"] == {}
