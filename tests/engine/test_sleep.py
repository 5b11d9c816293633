"""Sleep keeps the pool's blocks, and an engine uses them again only with the same weights.

A CPU has no sleep mode, so `sleeping` takes the place of vLLM's allocator. All the rest is vLLM's own.
"""

import pytest

from harness.engine.nursery import complete, post_route, prompt
from harness.support import eventually
from kvpool_cli.local.fleet import Fleet

pytestmark = pytest.mark.conformance

SLEEPING, MISHAPS = "tests.engine.sleeping", "tests.engine.mishaps"
OPTIONS = {"enable_sleep_mode": True, "prepare": lambda process: process.call(f"{SLEEPING}:install")}
TEXT = prompt(200, seed=1)


@pytest.fixture(scope="module")
def _sidecar():
    with Fleet() as fleet:
        yield fleet.sidecar()


@pytest.fixture
def sidecar(_sidecar):
    eventually(lambda: _sidecar.is_ready() and not _sidecar.get("/v1/status")["engines"], 60)
    _sidecar.post("/v1/reset")
    return _sidecar


def start(engines, sidecar, model="dense"):
    engine = engines.engine(model, sidecar, enable_prefix_caching=True, **OPTIONS)
    engine.wait_attached()
    return engine


def on_core(engine, method, *args):
    return engine.call(f"{SLEEPING}:on_core", method, *args)


def resident(sidecar):
    return sum(each["blocks"] for each in sidecar.get("/v1/classes")["classes"].values())


def test_a_servers_sleep_keeps_the_blocks_and_its_resets_do_not(engines, sidecar):
    server = engines.server("dense", sidecar, env={"VLLM_SERVER_DEV_MODE": "1"}, tensor_parallel_size=2, **OPTIONS)
    server.wait_ready()
    eventually(lambda: sidecar.get("/v1/status")["engines"], 60)
    attachments = sidecar.log().count("An engine attached")
    cold = complete(server.port, TEXT, 4)
    eventually(lambda: resident(sidecar) == 6)

    def assert_hit():
        warm = complete(server.port, TEXT, 4)
        assert (warm.cached, warm.matches(cold)) == (192, True)

    post_route(server.port, "/sleep?level=1")
    post_route(server.port, "/wake_up")
    assert_hit()

    post_route(server.port, "/sleep?level=2")
    post_route(server.port, "/wake_up?tags=weights")
    post_route(server.port, "/collective_rpc", method="reload_weights")
    post_route(server.port, "/wake_up?tags=kv_cache")
    assert_hit()
    assert sidecar.log().count("An engine attached") == attachments

    post_route(server.port, "/reset_prefix_cache?reset_external=true")
    assert (resident(sidecar), complete(server.port, TEXT, 4).cached) == (0, 0)
    eventually(lambda: resident(sidecar) == 6)

    post_route(server.port, "/pause?clear_cache=true")
    assert resident(sidecar) == 0


@pytest.mark.smoke
def test_copies_end_before_the_memory_goes_and_one_changed_bit_retires_the_engine(engines, sidecar):
    engine = start(engines, sidecar)
    worker = engine.call(f"{SLEEPING}:worker_identity")
    cold = engine.generate(prompt(200, seed=2), 4)
    engine.call("reset_prefix_cache", reset_connector=True)

    engine.call("set_stepping", False)
    engine.call(f"{MISHAPS}:delay", "save", 0.5)
    request = engine.submit(prompt(200, seed=2), 4)
    engine.call(f"{MISHAPS}:step", 1)  # its save waits for the next step
    on_core(engine, "sleep", 1, "keep")
    on_core(engine, "wake_up")
    assert engine.collect(request).matches(cold)
    on_core(engine, "pause_scheduler", "abort", False)
    on_core(engine, "release_kv_cache_memory")
    on_core(engine, "wake_up")
    warm = engine.generate(prompt(200, seed=2), 4)
    assert (warm.cached, warm.matches(cold)) == (192, True)
    assert engine.call(f"{SLEEPING}:worker_identity") == worker

    on_core(engine, "sleep", 2)
    on_core(engine, "wake_up")
    engine.call(f"{MISHAPS}:step", 2)  # an empty step leaves time for the reload
    engine.call(f"{SLEEPING}:reload_with_one_bit_changed", "model.layers.0.self_attn.v_proj.weight")
    before = sidecar.get("/v1/stats")
    changed = engine.generate(prompt(200, seed=2), 4)
    engine.generate(TEXT, 4)

    status = sidecar.get("/v1/status")
    assert changed.matches(cold), "the request is computed, with weights that are nearly the same"
    assert (status["stats"]["localHits"], status["stats"]["saved"]) == (before["localHits"], before["saved"])
    assert "weights were replaced" in status["notices"]["stoodDown"]
    assert "differs in /model/" in engine.log()
    assert resident(sidecar) == 6


def test_an_engine_that_runs_on_discarded_weights_saves_nothing(engines, sidecar):
    engine = start(engines, sidecar)

    on_core(engine, "sleep", 2)
    on_core(engine, "wake_up")
    engine.generate(TEXT, 4)

    assert "weights were replaced" in sidecar.get("/v1/status")["notices"]["stoodDown"]
    assert resident(sidecar) == 0
    eventually(lambda: not sidecar.get("/v1/status")["engines"])


def test_a_hybrid_hits_after_a_reload_but_not_after_a_sleep_that_its_scheduler_missed(engines, sidecar):
    engine = start(engines, sidecar, "mamba2")
    cold = engine.generate(TEXT, 4)

    on_core(engine, "sleep", 2)
    on_core(engine, "wake_up")
    on_core(engine, "collective_rpc", "reload_weights")
    warm = engine.generate(TEXT, 4)
    assert (warm.cached, warm.matches(cold)) == (192, True)

    sidecar.post("/v1/reset")
    on_core(engine, "collective_rpc", "sleep")
    on_core(engine, "collective_rpc", "wake_up")
    assert engine.generate(TEXT, 4).cached, "vLLM hits its own blocks, which were wiped"
    assert "by collective_rpc" in sidecar.get("/v1/status")["notices"]["stoodDown"]
    assert resident(sidecar) == 0
