"""A save copies a device block only while it holds the key's bytes, and one that cannot be made now is not lost."""

import os
import signal

import pytest

from harness.engine.nursery import BLOCK, prompt
from harness.support import eventually

pytestmark = pytest.mark.conformance

COLD = {"salt": "cold", "transfer": {"max_load_tokens": 0, "max_offload_tokens": 0}}
ROUNDING = 1e-3


def start(fleet, engines, model, *, without=None, **options):
    def prepare(process):
        if without:
            process.call("tests.engine.unguarded:take_out", without)

    sidecar = fleet.sidecar()
    engine = engines.engine(model, sidecar, prepare=prepare, **options)
    engine.wait_attached()
    return sidecar, engine


@pytest.mark.parametrize(
    "without",
    [None, pytest.param("early-flush", marks=pytest.mark.vllm(">=0.34"))],  # the V1 runner flushes in time by itself
)
def test_a_finished_requests_block_is_saved_before_its_next_owner_has_it_zeroed(fleet, engines, without):
    _, engine = start(fleet, engines, "mamba2", without=without, max_model_len=352, num_gpu_blocks_override=16)
    first = prompt(7 * BLOCK, seed=1)
    second = first + prompt(70, seed=2)
    cold = engine.generate(second, 6, **COLD)

    engine.call("set_stepping", False)  # so that the long prompt waits for the first one's blocks
    for request in [engine.submit(first, 1), engine.submit(prompt(330, seed=3), 1)]:
        engine.collect(request)
    engine.generate(second, 1)  # saves a state further on
    assert engine.call("reset_prefix_cache")
    warm = engine.generate(second, 6)

    assert warm.cached == 9 * BLOCK
    assert warm.matches(cold, ROUNDING) == (without is None)


# From 0.36 on, vLLM looks the windows up again after a reset itself.
@pytest.mark.parametrize("without", [None, pytest.param("live-table", marks=pytest.mark.vllm("<0.36"))])
def test_a_request_that_lives_through_a_reset_saves_no_window_that_has_moved_on(fleet, engines, without):
    _, engine = start(fleet, engines, "window", without=without, max_model_len=512, num_gpu_blocks_override=44)
    text = prompt(200, seed=1)
    cold = engine.generate(text, 8, **COLD)
    engine.call("set_stepping", False)
    long = engine.submit(text, 150)
    engine.call("tests.engine.mishaps:step", 110)
    for seed in range(3):
        engine.generate(prompt(320, seed + 2), 1, **COLD)  # takes the blocks that the window has left

    engine.call("reset_prefix_cache", reset_connector=True)
    engine.collect(long)
    assert engine.call("reset_prefix_cache")

    assert engine.generate(text, 8).matches(cold, ROUNDING) == (without is None)


@pytest.fixture(scope="module")
def chunking(nursery, module_fleet):
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 256, "max_model_len": 4096}
    sidecar, engine = start(module_fleet, nursery, "dense", num_gpu_blocks_override=130, **options)
    with engine:
        yield sidecar, engine


class Paused:
    """Stops the daemon at a stage of a save. The supervisor is stopped too, or it would replace the daemon."""

    def __init__(self, sidecar, engine, stage):
        self._sidecar, self._engine, self._stage = sidecar, engine, stage

    def __enter__(self):
        self._stopped = self._sidecar.daemon_pid(), self._sidecar.pid
        os.kill(self._sidecar.pid, signal.SIGSTOP)
        self._engine.call("tests.engine.mishaps:signal_at", self._stage, self._stopped[0], signal.SIGSTOP)

    def __exit__(self, *error):
        for pid in self._stopped:
            os.kill(pid, signal.SIGCONT)


@pytest.fixture
def pod(chunking):
    sidecar, engine = chunking
    engine.wait_attached()
    engine.call("set_stepping", False)
    before = sidecar.get("/v1/stats")
    return sidecar, engine, lambda: [sidecar.get("/v1/stats")[n] - before[n] for n in ("saved", "droppedSaves")]


@pytest.mark.parametrize("stage", ["reserve", "save", "commit"])
@pytest.mark.parametrize("steps_before", [2, 10], ids=["early", "to the end"])
def test_after_a_short_pause_of_the_sidecar_in_a_long_prefill_the_whole_prompt_hits(pod, stage, steps_before):
    sidecar, engine, counts = pod
    text = prompt(3000, seed=f"{stage}{steps_before}")
    request = engine.submit(text, 1)
    engine.call("tests.engine.mishaps:step", steps_before)

    with Paused(sidecar, engine, stage):
        engine.call("tests.engine.mishaps:step_for", 0.7)
    engine.collect(request)

    assert engine.call("tests.engine.mishaps:reached")
    assert counts() == [3000 // BLOCK, 0]
    assert engine.generate(text, 1).cached == 2976


@pytest.mark.parametrize("then", ["idle", "busy"])
def test_after_a_long_pause_each_full_block_is_stored_or_counted(pod, then):
    sidecar, engine, counts = pod
    request = engine.submit(prompt(3000, seed=then), 1)
    engine.call("tests.engine.mishaps:step", 4)

    with Paused(sidecar, engine, "reserve"):
        if then == "busy":  # this takes over most of the first prompt's device blocks
            engine.call("collect", request, saved=False)
            request = engine.submit(prompt(3000, seed=1), 1)
        engine.call("collect", request)  # returns once the engine has given up

    blocks = 3000 // BLOCK * (1 + (then == "busy"))
    eventually(lambda: sum(counts()) == blocks)
    assert all(counts())


def test_a_reset_that_finds_the_sidecar_away_is_made_up_for(pod):
    sidecar, engine, _ = pod
    text = prompt(100, seed=5)
    engine.generate(text, 1)

    with Paused(sidecar, engine, "reserve"):
        engine.generate(prompt(100, seed=6), 1)
        assert engine.call("reset_prefix_cache", reset_connector=True)
    engine.wait_attached()

    assert engine.generate(text, 1).cached == 0


def test_no_copy_is_under_way_once_a_rank_has_given_its_cache_up(pod):
    _, engine, _ = pod
    engine.call("tests.engine.mishaps:delay", "save", 0.5)
    request = engine.submit(prompt(100, seed=8), 4)
    engine.call("tests.engine.mishaps:step", 1)  # its save waits for the next step

    assert engine.call("tests.engine.mishaps:copies_ended_by_unregistering") == 1

    engine.collect(request)


@pytest.mark.parametrize("asks", ["do_remote_prefill", "do_remote_decode"])
def test_an_engine_without_nixl_uses_the_pool_whatever_a_request_asks_of_nixl(pod, asks):
    _, engine, _ = pod

    hits = [engine.generate(prompt(100, seed=asks), 1, transfer={asks: True}).cached for _ in range(2)]

    assert hits == [0, 96]
