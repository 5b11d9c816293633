"""An engine with --kv-events-config announces what its pool holds. Every event is checked against llm-d's rules."""

import itertools
import os
import signal

import numpy as np
import pytest

from harness.engine import loras
from harness.engine.nursery import BLOCK, complete, nixl, prompt
from harness.routers.subscriber import Subscriber, events_config
from harness.support import eventually
from kvpool.protocol.layout import size_for
from kvpool_sidecar.disk.format import disk_size_for
from tests.engine.test_data_parallel import IN_ONE_POD, two_ports  # noqa: F401 (a fixture)
from tests.engine.test_multimodal import IMAGE, OTHER_IMAGE
from tests.engine.test_multimodal import TEXT as WITH_IMAGE

pytestmark = pytest.mark.conformance

TEXT = prompt(200, seed=1)
SLOTS, DISK_ROWS = 16, 32
SMALL_POOL, SMALL_DISK = size_for(SLOTS, 128 << 10), disk_size_for(DISK_ROWS, 128 << 10)  # in blocks of `dense`

_seeds = itertools.count(100)


@pytest.fixture
def events(fleet):
    with Subscriber(fleet.free_port()) as subscriber:
        yield subscriber


def announcing(engines, model, sidecar, events, **options):
    engine = engines.engine(model, sidecar, kv_events_config=events_config(events.endpoint), **options)
    engine.wait_attached()
    return engine


def expect(events, tokens, text=TEXT, block=BLOCK, **named):
    eventually(lambda: events.router.matched(text, block, **named) == tokens)


def assert_described_as_by_vllm(events, medium="CPU"):
    ours, theirs = events.router.described[medium], events.router.described["GPU"]
    assert ours
    assert ours == {block: theirs.get(block) for block in ours}


@pytest.mark.smoke
def test_events_follow_the_pool_while_the_engine_is_idle(fleet, engines, events):
    sidecar = fleet.sidecar(size=SMALL_POOL)
    neighbour = engines.engine("dense", sidecar, wait=False)
    engine = announcing(engines, "dense", sidecar, events)
    neighbour.end()
    neighbour.wait_attached()
    assert neighbour.call("tests.engine.event_probes:cost") == (None, 0)
    assert engine.call("tests.engine.event_probes:cost") == ("KVEvents", 1)

    engine.generate(TEXT, 1)
    expect(events, 192)
    assert_described_as_by_vllm(events)

    neighbour.generate(prompt((SLOTS - 4) * BLOCK + 1, seed=2), 1)
    expect(events, 4 * BLOCK)
    assert events.router.blocks() == 4, "the engine does not know the neighbour's tokens"

    neighbour.generate(TEXT, 1)
    expect(events, 192)

    sidecar.kill()
    expect(events, 0)
    sidecar.start()
    expect(events, 192)

    os.kill(sidecar.daemon_pid(), signal.SIGKILL)
    eventually(lambda: sidecar.post("/v1/reset") is not None)
    eventually(lambda: events.router.blocks() == 0)


@pytest.mark.smoke
def test_a_reset_of_the_engine_is_told_at_once_and_what_the_pool_keeps_is_announced_again(fleet, engines, events):
    engine = announcing(engines, "dense", fleet.sidecar(), events)
    engine.generate(TEXT, 1)
    expect(events, 192)

    assert engine.call("reset_prefix_cache")
    expect(events, 0, medium="GPU")
    expect(events, 192)

    assert engine.call("reset_prefix_cache", reset_connector=True)
    engine.generate(other := prompt(100, seed=2), 1)
    expect(events, 96, other)
    assert events.router.blocks() == 3

    engine.call("reload_weights", "model.norm.weight")
    engine.generate(TEXT, 2)
    eventually(lambda: events.router.blocks() == 0)


def test_a_prompt_that_leaves_memory_stays_announced_for_as_long_as_the_disk_has_it(fleet, engines, events, tmp_path):
    disk = "--disk-dir", str(tmp_path), "--disk-size", str(SMALL_DISK), "--disk-write-rate", "1Gi"
    sidecar = fleet.sidecar(*disk, size=SMALL_POOL)
    engine = announcing(engines, "dense", sidecar, events)

    def use(blocks):
        for _ in range(blocks // 2):
            engine.generate(prompt(2 * BLOCK + 1, next(_seeds)), 1)
            engine.call("tests.engine.event_probes:wait_for_disk")

    def expect_in(*, memory, disk):
        expect(events, memory)
        expect(events, disk, medium="STORAGE")

    engine.generate(TEXT, 1)
    expect(events, 192)
    use(SLOTS)
    expect_in(memory=0, disk=192)
    assert_described_as_by_vllm(events, "STORAGE")

    assert engine.call("reset_prefix_cache")
    expect(events, 0, medium="GPU")
    expect_in(memory=0, disk=192)
    assert engine.generate(TEXT, 1).cached == 192
    expect_in(memory=192, disk=192)

    sidecar.kill()
    expect_in(memory=0, disk=0)
    sidecar.start()
    expect_in(memory=192, disk=192)

    use(SLOTS + DISK_ROWS + 8)
    expect_in(memory=0, disk=0)
    eventually(lambda: events.router.blocks("STORAGE") == sidecar.get("/v1/classes")["disk"]["blocks"] > 0)

    sidecar.post("/v1/reset")
    eventually(lambda: events.router.blocks("STORAGE") == 0)


def test_fetched_and_handed_over_blocks_are_announced(fleet, engines, events):
    fleet.metaserver()
    here, there = fleet.sidecar(), fleet.sidecar()
    other = engines.engine("dense", there, wait=False)
    engine = announcing(engines, "dense", here, events)
    other.end()
    fleet.wait_ready()
    for each in (engine, other):
        each.wait_attached(sharing=True)
    unseen = prompt(200, seed=2)
    other.generate(TEXT, 1)
    other.generate(unseen, 1)

    assert engine.generate(TEXT, 1, transfer={"max_offload_tokens": 0}).cached == 192
    expect(events, 192)

    here.post("/v1/reset")
    expect(events, 0)
    there.post("/v1/reset")  # a pool takes over no block from before its own reset
    other.generate(TEXT, 1)
    other.generate(unseen, 1)
    other.kill()
    assert there.stop() == 0
    expect(events, 192)
    assert events.router.blocks() == 6

    assert engine.generate(unseen, 1).cached == 192
    expect(events, 192, unseen)


def test_a_restarted_engine_clears_what_its_predecessor_announced(fleet, engines, events):
    sidecar = fleet.sidecar()
    with announcing(engines, "dense", sidecar, events) as engine:
        engine.generate(TEXT, 1)
        expect(events, 192)

    engine = announcing(engines, "dense", sidecar, events)
    expect(events, 0)

    assert engine.generate(TEXT, 1).cached == 192
    expect(events, 192)


def test_adapters_and_salts_are_announced_apart_and_a_replaced_adapter_is_withdrawn(fleet, engines, events, tmp_path):
    def mend(process):
        process.call("harness.engine.tweaks:mend_loras")

    engine = announcing(engines, "dense", fleet.sidecar(), events, prepare=mend, **loras.OPTIONS)
    lora = {"lora_name": "support", "lora_int_id": 7, "lora_path": str(tmp_path)}
    loras.write_lora(tmp_path, seed=1)

    engine.generate(TEXT, 1, lora=lora)  # which loads the adapter, so its content is known only afterwards
    engine.generate(TEXT[:100], 1, salt="tenant")
    engine.generate(TEXT[:140], 1, lora=lora, salt="tenant")
    expect(events, 192, lora="support")
    expect(events, 96, salt="tenant")
    expect(events, 128, lora="support", salt="tenant")
    expect(events, 0)
    assert_described_as_by_vllm(events)

    loras.write_lora(tmp_path, seed=2)
    engine.call("add_lora", lora | {"load_inplace": True})
    eventually(lambda: events.router.blocks() == 3)

    assert engine.generate(TEXT[:70], 1, lora=lora).cached == 0
    expect(events, 64, lora="support")


def test_images_are_announced_as_vllm_names_them(fleet, engines, events):
    engine = announcing(engines, "vision", fleet.sidecar(), events, skip_tokenizer_init=False)

    engine.generate(WITH_IMAGE, 1, image=IMAGE)
    engine.generate(WITH_IMAGE, 1, image=OTHER_IMAGE)

    eventually(lambda: events.router.blocks() == 6 + 5)
    assert sum(block["extra"] is not None for block in events.router.described["CPU"].values()) == 2 * 3
    assert_described_as_by_vllm(events)


@pytest.mark.vllm(">=0.34")
def test_a_hash_that_covers_the_next_token_is_announced_with_it(fleet, engines, events):
    def look_ahead(process):
        process.call("tests.engine.event_probes:hash_one_token_ahead")

    engine = announcing(engines, "dense", fleet.sidecar(), events, prepare=look_ahead)

    engine.generate(TEXT, 1, salt="tenant")

    expect(events, 192, salt="tenant")
    assert [block["lookahead"] for block in events.router.described["CPU"].values()] == [
        [each] for each in TEXT[32::32]
    ]
    assert_described_as_by_vllm(events)


@pytest.mark.parametrize(
    ("model", "options"),
    [("window", {}), ("mamba2", {}), ("mamba2", {"prefix_match_unit": 8}), ("gdn", {})],
    ids=["window", "mamba2", "finer hashes", "gdn"],
)
def test_only_the_full_attention_of_a_mixed_model_is_announced(fleet, engines, events, model, options):
    sidecar = fleet.sidecar()
    env = {"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": str(int(model != "window"))}
    engine = announcing(engines, model, sidecar, events, enable_prefix_caching=True, env=env, **options)
    block = engine.call("harness.engine.tweaks:block_size")
    text = prompt(3 * block - 4, seed=1)

    text += engine.generate(text, block).tokens

    expect(events, 3 * block, text, block)
    assert events.router.blocks() == 3
    assert_described_as_by_vllm(events)
    sidecar.post("/v1/reset")
    eventually(lambda: events.router.blocks() == 0)


def test_a_crowded_engine_announces_exactly_what_a_small_pool_keeps(fleet, engines, events):
    engine = announcing(engines, "dense", fleet.sidecar(size=SMALL_POOL), events, max_num_batched_tokens=96)
    random = np.random.default_rng(1)
    chats = [TEXT[: random.integers(0, 100)] + prompt(40, next(_seeds)) for _ in range(8)]

    for turn in range(4):
        names = [engine.submit(chat, 20) for chat in chats]
        if turn == 2:
            engine.call("reset_prefix_cache", reset_running_requests=True)
        chats = [chat + engine.collect(name).tokens for chat, name in zip(chats, names, strict=True)]

        held = [engine.call("tests.engine.event_probes:held", chat) for chat in chats]
        assert 0 < sum(held) < sum(len(chat) // BLOCK * BLOCK for chat in chats) or turn == 0
        for chat, tokens in zip(chats, held, strict=True):
            expect(events, tokens, chat)


def test_a_decode_engine_announces_nothing_since_it_loads_nothing(fleet, engines, events):
    engine = announcing(engines, "dense", fleet.sidecar(), events, kv_transfer_config=nixl("kv_consumer"))

    assert engine.call("tests.engine.event_probes:cost") == (None, 0)


def test_a_prefill_engine_announces_beside_nixl(fleet, engines, events):
    engine = announcing(engines, "dense", fleet.sidecar(), events, kv_transfer_config=nixl("kv_producer"))

    engine.generate(TEXT, 1)

    expect(events, 192)


def test_each_data_parallel_rank_announces_what_it_has_used(fleet, engines, two_ports):  # noqa: F811
    sidecar = fleet.sidecar()
    with Subscriber(two_ports[0]) as first, Subscriber(two_ports[1]) as second:
        options = {"data_parallel_size": 2, "api_server_count": 1, "kv_events_config": events_config(first.endpoint)}
        server = engines.server("dense", sidecar, env=IN_ONE_POD, **options)
        server.wait_ready()
        eventually(lambda: sidecar.get("/v1/status")["engines"] == 2, 60)

        complete(server.port, TEXT, 1, rank=0)
        expect(first, 192)
        assert complete(server.port, TEXT[:100], 1, rank=1).cached == 96
        expect(second, 96)

        sidecar.post("/v1/reset")
        expect(first, 0)
        expect(second, 0)
        assert [{rank for _, _, rank in each.batches} for each in (first, second)] == [{0}, {1}]
