import pytest

from tests.unit.cli.support import chatty_prompts, results, run, trace_text


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("disks") / "trace"
    path.write_text(trace_text(chatty_prompts(300)))
    return path


def test_every_policy_with_a_disk_comes_close_to_one_cache_of_both_sizes_and_writes_each_block_once(trace):
    without, ideal = results(trace, "--tokens", "150k"), results(trace, "--tokens", "1M")["global-lru", 1_000_000]

    found = results(trace, "--tokens", "150k", "--disk-tokens", "850k")

    assert found["global-lru", 150_000]["hitRate"] == pytest.approx(ideal["hitRate"], abs=0.001)
    for case in [(policy, 150_000) for policy in ("lru", "two-class", "keeper")]:
        assert without[case]["hitRate"] + 0.05 < found[case]["hitRate"] > ideal["hitRate"] - 0.02
        assert 0 < found[case]["diskWritten"] <= ideal["missed"]
        assert 0 < found[case]["diskHits"] < found[case]["blocks"] - found[case]["missed"]
        assert (without[case]["diskHits"], without[case]["diskWritten"]) == (0, 0)


def test_the_wear_is_shown_and_the_write_rate_is_named_only_where_it_would_cost_hits(trace):
    choices = trace, "--tokens", "100k", "--policy", "keeper", "--bytes-per-token", "128Ki", "--disk-tokens"

    (small,) = results(*choices, "900k").values()

    tokens_a_second = small["diskWritten"] * 512 / 300
    assert small["driveWritesPerDay"] == pytest.approx(tokens_a_second * 86_400 / 900_000, rel=0.02)
    assert small["diskWriteRate"] == pytest.approx(tokens_a_second * (128 << 10) / 4, rel=0.02)
    assert "would need spec.disk.writeRate" in run(*choices, "0,900k").output
    assert "would cost the best run no hits" in run(*choices, "1G").output


@pytest.mark.parametrize(("sizes", "cure"), [("100", "Give --disk-tokens 2048"), ("14,000,000", "commas"), ("x", "4M")])
def test_a_wrong_size_of_disk_is_refused(trace, sizes, cure):
    finished = run(trace, "--disk-tokens", sizes)

    assert finished.exit_code != 0
    assert cure in finished.output
