import runpy
from xml.etree import ElementTree

import pytest

from kvpool.protocol.layout import slots_in
from kvpool_cli.commands import simulate
from kvpool_cli.commands.options import quantity
from kvpool_cli.commands.replay import command as replay
from kvpool_cli.replay.cases import Bound
from kvpool_cli.replay.sizing import spec_size
from kvpool_common.policy import POLICIES
from kvpool_common.policy.keeper import Keeper
from tests.unit.cli.support import chatty_prompts, json_lines, results, row, run, trace_text


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "[bold]<chat>&:smile:.jsonl"
    path.write_text(trace_text(chatty_prompts(100)))
    return path


def drawn(path):
    """Return the texts of an SVG, and the heights of each line's points."""
    svg = ElementTree.parse(path)
    lines = [line.get("points").split() for line in svg.findall("{*}polyline")]
    return [text.text for text in svg.findall("{*}text")], [[-float(p.split(",")[1]) for p in line] for line in lines]


def test_json_has_one_object_per_policy_and_size(tmp_path):
    (tmp_path / "trace").write_text(trace_text([[1, 2], [1, 2, 3]], apart_ms=6000))

    found = results(tmp_path / "trace", "--topology", "2mixed", "--tokens", "1M, 2048,", "--policy", "LRU,belady,lru")

    assert list(found) == [("lru", 2048), ("belady", 2048), ("lru", 10**6), ("belady", 10**6)]
    ample = found["lru", 10**6]
    assert [ample[name] for name in ("blocks", "missed", "fetched", "evicted", "hitRate")] == [5, 3, 2, 0, 0.4]
    assert ample["redundancy"] == {
        "final": 5 / 3,
        "tail": 1,
        "mean": 1,
        "ownerRecords": 5,
        "byOwners": {"1": 1, "2": 2, "3": 0, "4+": 0},
    }


def test_coarse_blocks_are_counted_in_blocks_of_sixteen_tokens():
    (result,) = results("demo", "--tokens", "1G", "--policy", "belady").values()

    assert result["missed"] * result["blockTokens"] == 32 * (8 * 8192 + 7 * 128)
    assert result["blockTokens"] == 16


def test_affine_routing_spares_mixed_replicas_their_fetches(trace):
    fetched = {
        routing: results(trace, "--topology", "2mixed", "--policy", "lru", "--routing", routing)["lru", 4_000_000]
        for routing in ("round-robin", "affine")
    }

    assert fetched["affine"]["fetched"] < fetched["round-robin"]["fetched"] / 2


def test_one_size_prints_every_figure_and_draws_redundancy_over_time(trace, tmp_path):
    choices = trace, "--tokens", "100k", "--policy", "lru,keeper", "--bytes-per-token", "128Ki"
    lru, keeper = results(*choices).values()

    printed = run(*choices, "--svg", tmp_path / "chart.svg").stdout

    rows = [" ".join(line.split()) for line in printed.splitlines()]
    assert rows[0] == f"{trace.name}: 100 requests on 2P2D, round-robin routing"
    assert rows[1] == f"Corpus SHA-256: {lru['corpusSha256']}"
    assert f"Missed blocks {lru['missed']} {keeper['missed']} ({keeper['missed'] / lru['missed'] - 1:+.1%})" in rows
    assert f"Bytes fetched from peers {lru['fetched'] * 512 * 128 * 1024 / 1e9:.2f} GB" in "\n".join(rows)
    assert "spec.size 4Gi 4Gi" in rows
    texts, (lru_line, keeper_line) = drawn(tmp_path / "chart.svg")
    assert {"Redundancy over time", "lru", "keeper"} < set(texts)
    assert any(trace.name in text for text in texts)
    assert len(lru_line) == 99 // 5
    assert lru_line[-1] > keeper_line[-1]


def test_several_sizes_name_the_cheapest_good_one_and_draw_hit_rate_by_size(trace, tmp_path):
    choices = "--tokens", "50k,200k,2M", "--policy", "lru,keeper", "--bytes-per-token", "128Ki"

    printed = run(trace, *choices, "--svg", tmp_path / "chart.svg").stdout

    assert "keeper with 200k tokens (spec.size: 7Gi)" in printed
    assert "More memory" not in printed
    texts, (lru_line, keeper_line) = drawn(tmp_path / "chart.svg")
    assert {"Hit rate by size", "50k", "200k", "2M"} < set(texts)
    assert lru_line[0] < keeper_line[0] < lru_line[2] == keeper_line[2]


class Newcomer(Keeper):
    name = "newcomer"


def test_a_newly_registered_policy_is_compared_drawn_and_recommended(trace, tmp_path, monkeypatch):
    monkeypatch.setitem(POLICIES, Newcomer.name, Newcomer())
    command = runpy.run_path(simulate.__file__)["command"]  # it reads the registry when it is defined

    one_size = run(trace, "--tokens", "100k", "--svg", tmp_path / "chart.svg", command=command).stdout
    two_sizes = run(trace, "--tokens", "50k,200k", "--policy", "lru,newcomer", command=command).stdout

    [missed] = [line for line in one_size.splitlines() if "Missed blocks" in line]
    assert missed.count("%") == len(POLICIES) - 1, "each policy but lru is compared with lru"
    colours = [line.get("stroke") for line in ElementTree.parse(tmp_path / "chart.svg").findall("{*}polyline")]
    assert len(set(colours)) == len(colours) == len(POLICIES) + len(Bound)
    assert "newcomer with 200k tokens" in two_sizes


def test_ample_memory_needs_no_more_than_the_default_policy(trace):
    assert "two-class with 2M tokens" in run(trace, "--tokens", "2M,4M", "--policy", "lru,two-class,keeper").stdout


def test_sizes_that_are_all_too_small_are_called_so(trace):
    assert "More memory than you tried would hit more" in run(trace, "--tokens", "20k,40k", "--policy", "lru").stdout


@pytest.mark.parametrize(
    ("tokens", "size"),
    [(4, "16Mi"), (4 * 1024, "130Mi"), (4 * 8192, "2Gi"), (4 * 8176, "1024Mi"), (4_000_000, "123Gi")],
)
def test_spec_size_holds_a_pods_part_and_the_slot_table(tokens, size):
    assert spec_size(tokens, nodes=4, bytes_per_token=128 << 10) == size
    assert slots_in(quantity(size), 16 * 128 << 10) * 16 * 4 >= tokens


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["multiturn"], "Cannot read 'multiturn': No such file or directory. WORKLOAD is demo, multi-turn or a trace"),
        (["/"], "Cannot read '/': Is a directory"),
        ([__file__], "line 1: JSON is malformed"),
        (["demo", "--topology", "4M"], "as 2P6D, or replicas as 4mixed"),
        (["demo", "--topology", "2P0D"], "not a topology"),
        (["demo", "--topology", "1000P25D"], "at most 1024"),
        (["demo", "--tokens", "4GB"], "'4GB' is not a positive amount"),
        (["demo", "--tokens", "4,000,000"], "commas separate sizes"),
        (["demo", "--tokens", "4"], "Give --tokens 512 or more"),
        (["demo", "--policy", "lru,fifo"], "'fifo' is not one of lru, two-class, keeper, global-lru, belady"),
        (["demo", "--bytes-per-token", "0"], "not a positive amount"),
        (["demo", "--block-tokens", "0"], "0 is not in the range"),
        (["demo", "--time-unit", "h"], "Give s, ms, us or ns"),
        (["demo", "--time-unit", "s"], "--time-unit describes a trace file"),
        (["demo", "--svg", "/no/such/folder.svg"], "its folder is missing"),
    ],
)
def test_bad_input_is_refused_with_its_cause_before_anything_runs(arguments, message):
    refused = run(*arguments)

    assert (refused.exit_code != 0, refused.stdout) == (True, "")
    assert message in refused.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy", "belady"], "Only `kvpool simulate` has that bound"),
        (["--topology", "65mixed"], "at most 64 sidecars"),
    ],
)
def test_what_cannot_run_live_is_sent_to_simulate(arguments, message):
    assert message in run("demo", *arguments, command=replay).stderr


@pytest.mark.parametrize("by_variable", [False, True])
def test_what_a_trace_leaves_open_is_asked_for_and_then_taken(tmp_path, monkeypatch, by_variable):
    path = tmp_path / "trace"
    path.write_text(json_lines([row(0, 70, [1]), row(30, 130, [1, 2])]))
    flags = ["--policy", "lru"]

    for flag, variable, value in (("--block-tokens", "BLOCK_TOKENS", "64"), ("--time-unit", "TIME_UNIT", "s")):
        for command in (simulate.command, replay):
            refused = run(path, *flags, command=command)
            assert (refused.exit_code, refused.stdout, flag in refused.stderr) == (1, "", True)
        if by_variable:
            monkeypatch.setenv(f"KVPOOL_{variable}", value)
        else:
            flags += [flag, value]

    printed = run(path, *flags).stdout
    assert "Blocks have 64 tokens.\nTimestamps are read as seconds, so the trace spans 30.0 s." in printed
    assert "Unlimited memory would hit 33.3%" in printed
