import pytest

from kvpool_cli.commands.replay import command as replay
from tests.unit.cli.support import chatty_prompts, results, trace_text


@pytest.mark.timeout(600)
def test_live_disks_give_the_simulated_figures(tmp_path):
    (tmp_path / "trace").write_text(trace_text(chatty_prompts(200)))
    choices = tmp_path / "trace", "--tokens", "100k", "--disk-tokens", "300k", "--policy", "keeper,two-class"

    live, simulated = results(*choices, command=replay), results(*choices)

    for case, expected in simulated.items():
        assert live[case]["hitRate"] == pytest.approx(expected["hitRate"], abs=0.04)
        assert live[case]["diskWritten"] == pytest.approx(expected["diskWritten"], rel=0.15)
        assert live[case]["diskHits"] > expected["diskHits"] / 2
