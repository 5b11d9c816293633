import ast
import importlib
import subprocess
from pathlib import Path

import pytest

from kvpool.engine.stand_down import Unsupported
from kvpool.vllm import releases
from kvpool.vllm.releases.name_check import missing_names

PLUGIN = Path(releases.__file__).parents[1]
RIG = Path(__file__).parents[2] / "rigs/engine/engine"


@pytest.mark.parametrize("version", ["0.31.0", "0.33.1", "0.35.0+cu129", "0.36.0rc2", "0.36.1.dev7+g1a2b3c.d20261224"])
def test_any_build_of_a_supported_release_has_an_adapter(version):
    assert importlib.import_module(f"{releases.adapter_for(version)}.names").NAMES


@pytest.mark.parametrize("version", ["0.30.0", "0.3.1", "0.37.0", "0.360.0", "1.35.0", "dev", ""])
def test_another_release_is_told_which_ones_work(version):
    with pytest.raises(Unsupported, match=r"Use an image with vLLM 0\.31 to 0\.36\."):
        releases.adapter_for(version)


def test_the_rig_runs_every_supported_release():
    on_the_rig = subprocess.check_output([RIG, "releases"], text=True).split()

    assert [version.rpartition(".")[0] for version in on_the_rig] == list(releases.ADAPTERS)


def test_the_check_finds_methods_fields_and_attributes_and_names_what_is_missing():
    rows = [
        ("queue:LifoQueue", "put maxsize size"),
        ("kvpool.engine.job_slots:JobSlots", "grant grants"),
        ("queue", "Empty Emptied"),
        ("queue:Stack", "put"),
        ("queues", "Queue"),
    ]

    assert missing_names(rows) == [
        "queue:LifoQueue.size",
        "kvpool.engine.job_slots:JobSlots.grants",
        "queue.Emptied",
        "queue:Stack",
        "queues",
    ]


def test_each_private_name_of_vllms_that_is_used_is_checked_at_start_up():
    nodes = [node for path in PLUGIN.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    of_others = {node.attr for node in attributes if ast.unparse(node.value) not in ("self", "cls", "super()")}
    tables = (importlib.import_module(f"{releases.adapter_for(release)}.names").NAMES for release in releases.ADAPTERS)
    checked = {name for table in tables for _, names in table for name in names.split()}

    private = {name for name in of_others if name.startswith("_") and not name.startswith("__")}

    assert "_req_status" in private
    assert private - checked == set()
