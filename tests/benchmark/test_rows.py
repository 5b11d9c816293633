"""The benchmark at a tiny size, without peers: its rows work, and its checks can fail. No time is judged."""

import subprocess
import sys
import tempfile
from xml.etree import ElementTree

import msgspec
import pytest

from bench.document import END, START
from bench.report import BenchmarkRun, RowGroup, cells
from bench.results import OURS, Check, Row, WrongResult
from bench.stores.base import Prefix
from bench.stores.limits import Memcpy
from bench.synthetic_engine import SyntheticEngine
from bench.testbed import ROOT

ROWS = {
    "peer": 4,
    "owners": 2,
    "hand-over": 3,
    "disk": 4,
    "disk-busy": 7,
    "disk-adoption": 4,
    "lookup": 2,
    "metaserver": 2,
    "metaserver-capacity": 2,
    "metaserver-recovery": 3,
    "metaserver-memory": 2,
    "metaserver-growth": 3,
    "sidecar-growth": 4,
    "idle": 2,
    "sizing": 3,
    "vllm-slow-link": 3,
    "vllm-events": 2,
    "events": 4,
    "planning": 3,
}


def command(module, *arguments):
    return subprocess.run([sys.executable, "-m", module, *arguments], cwd=ROOT, capture_output=True, text=True)


def measure(rows, output):
    done = command("bench", "--tiny", "--no-peers", "--rows", rows, "--json", output)
    assert done.returncode == 0, done.stderr
    return msgspec.json.decode(output.read_bytes(), type=BenchmarkRun), done.stdout


@pytest.mark.parametrize("group", ROWS)
def test_each_row_is_measured_printed_and_saved(group, tmp_path):
    run, printed = measure(group, tmp_path / "run.json")

    assert len(run.rows) == ROWS[group]
    assert all(row.samples[OURS] and f"| {row.title} |" in printed for row in run.rows)


def test_the_page_and_its_chart_are_written_from_a_run(tmp_path):
    run, _ = measure("local", tmp_path / "run.json")
    (tmp_path / "benchmarks.md").write_text(f"before\n{START}\nstale\n{END}\nafter\n")

    assert command("bench.document", tmp_path / "run.json", "--docs", tmp_path).returncode == 0

    page, chart = (tmp_path / "benchmarks.md").read_text(), ElementTree.parse(tmp_path / "benchmarks.svg")
    assert (page[:7], page[-6:], "stale" in page) == ("before\n", "after\n", False)
    assert page.count("Mooncake: left out") == len(run.rows) == 12
    assert "its times mean nothing" in page
    assert page.count(" memcpy |\n") == 12  # each row ends with its ratio, and shows no target or verdict
    assert "".join(chart.getroot().itertext()).count("memcpy") == 6  # the rows for vLLM's copies


def test_an_update_writes_only_the_rows_of_its_run_and_only_from_the_same_machine(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text(f"{START}\n\nMachine A; Python.\n\n| Old | 1 s |  |  |\n| Kept | 2 s |  |  |\n\n{END}\n")

    def update(machine, scale="full"):
        rows = [Row("New", "s", {OURS: [3]}), Row("Old", "s", {OURS: [4]})]
        run = BenchmarkRun(scale, machine, {}, {"hand-over": RowGroup(rows, 1, 0)})
        (tmp_path / "run.json").write_bytes(msgspec.json.encode(run))
        return command("bench.document", tmp_path / "run.json", "--docs", tmp_path, "--update")

    assert "another machine or size" in update("Machine B").stderr
    assert "another machine or size" in update("Machine A", "tiny").stderr
    assert update("Machine A").returncode == 0

    table = "| Old | 4 s |  |  |\n| Kept | 2 s |  |  |\n| New | 3 s |  |  |"
    assert page.read_text() == f"{START}\n\nMachine A; Python.\n\n{table}\n\n{END}\n"
    assert not (tmp_path / "benchmarks.svg").exists()


def test_an_unknown_row_is_refused_with_the_choices():
    done = command("bench", "--rows", "local,lokup")

    assert done.returncode == 1
    assert done.stderr.startswith("Error: There are no rows named 'lokup'. Choose from local, peer, owners,")


def test_a_disk_folder_in_memory_is_refused(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        done = command("bench", "--no-peers", "--rows", "disk", "--disk-dir", folder, "--json", tmp_path / "run.json")

    assert done.returncode == 1
    assert "is in memory (tmpfs). Pass a folder on a disk as --disk-dir." in done.stderr


class FlipsTheLastBit(Memcpy):
    def load(self, call):
        loaded = super().load(call)
        self.memory[-1, -1] ^= 1
        return loaded


class CopiesNothing(Memcpy):
    def load(self, call):
        return call[0].length


class ServesAnotherPrompt(Memcpy):
    def load(self, call):
        return super().load(self.prepare(call[0]._replace(prompt=1)))


@pytest.mark.parametrize("store", [FlipsTheLastBit, CopiesNothing, ServesAnotherPrompt])
def test_a_store_that_gives_wrong_bytes_gets_no_time(store):
    engine = SyntheticEngine(store(4, 8192, pool_bytes=1 << 20), call_bytes=4 * 8192)
    assert engine.save([Prefix(1, 4)])
    assert engine.save([Prefix(2, 4)])

    with pytest.raises(WrongResult, match="wrong bytes"):
        engine.load([Prefix(2, 4)])


def test_a_row_is_judged_round_by_round_against_the_limit_and_the_best_peer():
    samples = {OURS: [4, 8, 12], "limit": [5, 10, 15], "slow": [1, 2, 3], "fast": [4, 4, 4]}
    row = Row("Load", "GB/s", samples, [Check("limit", at_least=0.85)], {"third": "cannot"}, {"slow": 2})

    assert cells(row.against_best(["slow", "fast", "third"], at_least=2)) == [
        "Load",
        "8 GB/s (6-10)",
        "limit 10 (7.5-12.5); slow 2 (1.5-2.5), 2 retried; fast 4; third: cannot",
        "0.8x limit, ≥ 0.85; 2x (1.5-2.5) fast, ≥ 2",
        "**no**, yes",
    ]
