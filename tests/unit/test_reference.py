import re
from pathlib import Path

import pytest

from kvpool_cli.commands import metaserver, operator, sidecar

REFERENCE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()


@pytest.mark.parametrize(
    "command", [metaserver.command, sidecar.command, operator.command], ids=lambda command: command.name
)
def test_the_reference_lists_each_flag_with_its_default(command):
    section = REFERENCE.split(f"## `kvpool {command.name}`")[1].split("\n## ")[0]

    documented = dict(re.findall(r"^\| `(--[a-z-]+)` \|([^|]*)\|", section, re.MULTILINE))

    assert list(documented) == [flag.opts[0] for flag in command.params]
    for flag in command.params:
        if type(flag.default) in (str, int):
            assert documented[flag.opts[0]].strip() == f"`{flag.default}`"
        assert flag.required == (documented[flag.opts[0]].strip() == "required")
