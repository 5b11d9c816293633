"""A daemon with hundreds of peers has more descriptors than `select` can name."""

from harness.support import eventually
from tests.live.faults.parts import SIZE, keys_of

TAKE_THE_LOW_NUMBERS = """
import os, sys
if "kvpool_sidecar.daemon" in sys.orig_argv:
    from kvpool_common.descriptors import raise_descriptor_limit
    raise_descriptor_limit()
    for _ in range(1024):
        os.open(os.devnull, os.O_RDONLY)
"""


def test_a_daemon_with_over_a_thousand_descriptors_starts_an_agent_that_works(fleet, attach, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(TAKE_THE_LOW_NUMBERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    fleet.metaserver()
    sidecars = [fleet.sidecar(size=SIZE) for _ in range(2)]
    (source, reader), keys = map(attach, sidecars), keys_of("a", 2)
    source.save(keys)

    eventually(lambda: reader.load(keys) == 2 or "The NIXL agent stops" in sidecars[1].log(), 90)

    assert "The NIXL agent stops" not in sidecars[1].log()
