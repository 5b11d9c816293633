import pytest

from kvpool_cli.replay.trace import read_trace
from tests.unit.cli.support import json_lines


@pytest.fixture
def read(tmp_path):
    """Read a trace that is given as rows, text or bytes."""

    def read(content, **flags):
        content = json_lines(content) if isinstance(content, list) else content
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / "trace", **flags)

    return read
