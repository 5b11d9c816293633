"""Pods share an adapter's blocks if they have loaded the same content, and never otherwise.

The pods keep one adapter in memory, so loading another makes vLLM drop it, and read its files again when next asked.
"""

import itertools

import pytest

from harness.engine import loras
from harness.engine.loras import write_lora
from harness.engine.nursery import MODELS, engine_options, nixl, prompt
from harness.support import eventually, metric
from kvpool_cli.local.fleet import Fleet

TEXT, OTHER_TEXT = prompt(200, seed=1), prompt(200, seed=2)
FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}
OLD, NEW = 1, 2  # seeds of an adapter's content
BESIDE_NIXL = loras.OPTIONS | {"kv_transfer_config": nixl("kv_both")}

_numbers = itertools.count(1)


def named(folder, **more):
    return {"lora_name": "support", "lora_int_id": next(_numbers), "lora_path": str(folder)} | more


class Pod:
    def __init__(self, engine, sidecar):
        self.engine, self.sidecar = engine, sidecar

    def load(self, lora, **more):
        self.engine.call("add_lora", lora | more)

    def ask(self, lora, text=TEXT, count=8, **options):
        return self.engine.generate(text, count, lora=lora, **options)

    def ask_pool(self, lora, text=TEXT):
        assert self.engine.call("reset_prefix_cache")
        return self.ask(lora, text)

    def drop_adapter(self, tmp_path):
        write_lora(tmp_path / "another", seed=3)
        self.load(named(tmp_path / "another"))

    def saved(self):
        return self.sidecar.get("/v1/stats")["saved"]

    def bypassed(self, cause):
        return metric(self.sidecar, f'kvpool_bypassed_requests_total{{cause="{cause}"}}')


@pytest.fixture(scope="module")
def cold(nursery, tmp_path_factory):
    """Gives the answer of an engine without kvpool or a prefix cache."""
    adapters = {}
    for seed in (OLD, NEW):
        adapters[seed] = named(folder := tmp_path_factory.mktemp("cold"))
        write_lora(folder, seed)
    with nursery.engine("dense", enable_prefix_caching=False, **loras.OPTIONS) as engine:
        yield lambda seed, text=TEXT: engine.generate(text, 8, lora=adapters.get(seed))


@pytest.fixture(scope="module")
def fleet():
    with Fleet() as fleet:
        fleet.metaserver()
        yield fleet


def mend_loras(process):
    process.call("harness.engine.tweaks:mend_loras")


def start_pods(nursery, fleet, *options):
    sidecars = [fleet.sidecar() for _ in options]
    engines = [
        nursery.engine("dense", sidecar, wait=False, prepare=mend_loras, **own)
        for sidecar, own in zip(sidecars, options, strict=True)
    ]
    fleet.wait_ready()
    for engine in engines:
        engine.end()
        engine.wait_attached(sharing=True)
    return list(map(Pod, engines, sidecars))


@pytest.fixture(scope="module")
def pods(nursery, fleet):
    """They can also be a prefill and a decode engine."""
    first, second = start_pods(nursery, fleet, BESIDE_NIXL, BESIDE_NIXL)
    with first.engine, second.engine:
        yield first, second


@pytest.fixture(scope="module")
def odd_pod(nursery, fleet):
    """It keeps two adapters in memory, and applies them to some layers only."""
    (pod,) = start_pods(nursery, fleet, BESIDE_NIXL | {"max_cpu_loras": 2, "lora_target_modules": ["qkv_proj"]})
    with pod.engine:
        yield pod


@pytest.fixture
def lora(tmp_path):
    write_lora(tmp_path, OLD)
    return named(tmp_path)


@pytest.mark.conformance
@pytest.mark.smoke
def test_a_pod_that_has_loaded_the_same_adapter_hits_on_its_first_request(pods, cold, lora):
    first, second = pods
    before = first.bypassed("lora_not_loaded")
    computed = first.ask(lora)  # its own step loads the adapter
    second.load(lora)

    shared, base = second.ask(lora), second.ask(None)

    assert (computed.cached, shared.cached, base.cached) == (0, 192, 0)
    assert computed.matches(cold(OLD))
    assert shared.matches(cold(OLD))
    assert base.matches(cold(None))
    assert not cold(OLD).matches(cold(NEW))
    assert not cold(OLD).matches(cold(None))
    eventually(lambda: first.bypassed("lora_not_loaded") == before + 1)


@pytest.mark.conformance
def test_other_content_under_the_same_name_and_path_is_a_miss(pods, cold, lora, tmp_path):
    first, second = pods
    first.load(lora)
    write_lora(tmp_path, NEW)
    second.load(lora)

    old, new, new_again = first.ask(lora), second.ask(lora), second.ask_pool(lora)

    assert (old.cached, new.cached, new_again.cached) == (0, 0, 192)
    assert old.matches(cold(OLD))
    assert new.matches(cold(NEW))
    assert new_again.matches(cold(NEW))


@pytest.mark.conformance
def test_an_adapter_that_vllm_dropped_hits_until_its_files_are_replaced(pods, cold, lora, tmp_path):
    pod = pods[0]
    pod.ask(lora)
    pod.drop_adapter(tmp_path)
    write_lora(tmp_path, OLD)
    same = pod.ask_pool(lora)
    pod.drop_adapter(tmp_path)
    write_lora(tmp_path, NEW)

    reloaded = pod.ask_pool(lora)

    assert same.cached == 192
    assert same.matches(cold(OLD))
    assert reloaded.matches(cold(NEW)), "the old content's blocks met the new content"


@pytest.mark.conformance
@pytest.mark.smoke
def test_what_vllm_mixes_after_a_silent_reload_reaches_no_pool(pods, cold, lora, tmp_path):
    first, second = pods
    first.ask(lora, TEXT[:100])
    second.load(lora)
    first.drop_adapter(tmp_path)
    write_lora(tmp_path, NEW)
    saved = first.saved()

    mixed = first.ask(lora)  # hits the old content's blocks in vLLM's own cache

    assert mixed.cached == 96
    assert not mixed.matches(cold(OLD))
    assert not mixed.matches(cold(NEW))
    assert first.saved() == saved
    assert first.ask(lora).matches(cold(NEW))
    second.load(lora, load_inplace=True)
    shared = second.ask(lora)
    assert shared.cached == 192
    assert shared.matches(cold(NEW))


@pytest.mark.conformance
def test_a_reload_in_place_under_a_running_request_spoils_nothing_that_is_shared(pods, cold, lora, tmp_path):
    first, second = pods
    first.load(lora)
    first.ask(lora)
    before, saved = first.bypassed("lora_changed"), first.saved()
    first.engine.call("set_stepping", False)
    running = first.engine.submit(TEXT, 70, lora=lora)
    first.engine.call("step")
    write_lora(tmp_path, NEW)

    first.load(lora, load_inplace=True)
    meanwhile = first.ask(lora)
    first.engine.collect(running)
    first.engine.call("set_stepping", True)

    assert meanwhile.matches(cold(NEW))
    assert first.saved() == saved
    eventually(lambda: first.bypassed("lora_changed") == before + 1)
    second.load(lora)
    after, shared = first.ask(lora), second.ask(lora)
    assert (after.cached, shared.cached) == (0, 192)
    assert after.matches(cold(NEW))
    assert shared.matches(cold(NEW))


def test_a_write_into_the_file_of_a_loaded_adapter_changes_nothing(odd_pod, cold, lora, tmp_path):
    """vLLM copies an adapter from memory to the device each time that it takes its turn."""
    odd_pod.load(lora)
    odd_pod.drop_adapter(tmp_path)  # from the device alone

    write_lora(tmp_path, NEW, overwrite=True)

    assert odd_pod.ask(lora).matches(cold(OLD))


def test_an_adapter_from_a_hub_hits_only_while_vllm_has_it_in_memory(pods, cold, tmp_path):
    """The hub is its local cache, whose branch moves on to another commit."""
    pod, repository, lora = pods[0], tmp_path / "models--team--support", named("team/support")
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    for seed in (OLD, NEW):
        write_lora(repository / "snapshots" / (str(seed) * 40), seed)
    (repository / "refs/main").write_text(str(OLD) * 40)
    pod.engine.call("tests.engine.mishaps:use_hub_cache", str(tmp_path))
    pod.ask(lora)
    in_memory = pod.ask_pool(lora)
    pod.drop_adapter(tmp_path)
    (repository / "refs/main").write_text(str(NEW) * 40)

    reloaded = pod.ask_pool(lora)

    assert in_memory.cached == 192
    assert in_memory.matches(cold(OLD))
    assert reloaded.matches(cold(NEW))


def test_a_number_that_is_used_again_for_another_path_shares_nothing_wrong(pods, cold, lora, tmp_path):
    first, second = pods
    first.load(lora)
    write_lora(tmp_path / "new", NEW)
    renamed = lora | {"lora_path": str(tmp_path / "new")}
    before = first.bypassed("lora_unidentified")

    first.engine.call("tests.engine.mishaps:forget_lora_numbers")
    kept = first.ask(renamed)
    second.load(renamed)

    assert kept.matches(cold(OLD))
    assert second.ask(renamed).matches(cold(NEW))
    eventually(lambda: first.bypassed("lora_unidentified") == before + 1)


@pytest.mark.conformance
@pytest.mark.parametrize("prefill_has", ["the same", "other content", "other content since this step"])
def test_decode_saves_what_it_pulls_only_from_the_same_content(pods, lora, tmp_path, prefill_has):
    prefill, decode = pods
    prefill.load(lora)
    decode.load(lora)
    if prefill_has != "the same":
        write_lora(tmp_path, NEW)
        prefill.drop_adapter(tmp_path)
    if prefill_has == "other content":
        prefill.load(lora)
    before, saved = decode.bypassed("other_origin"), decode.saved()

    transfer = prefill.ask(lora, count=1, transfer=FOR_DECODE).transfer
    decode.ask(lora, transfer=transfer)

    assert transfer["remote_block_ids"]
    assert decode.saved() - saved == (6 if prefill_has == "the same" else 0)
    eventually(lambda: decode.bypassed("other_origin") - before == (prefill_has != "the same"))


@pytest.mark.parametrize("parallel", [pytest.param("tensor", marks=pytest.mark.conformance), "pipeline"])
def test_all_ranks_of_an_engine_report_what_they_load(engines, fleet, cold, lora, tmp_path, parallel):
    (pod,) = start_pods(engines, fleet, loras.OPTIONS | {f"{parallel}_parallel_size": 2})
    pod.ask(lora)
    old = pod.ask_pool(lora)
    write_lora(tmp_path, NEW)

    pod.load(lora, load_inplace=True)
    new, new_again = pod.ask(lora), pod.ask_pool(lora)

    assert (old.cached, new.cached, new_again.cached) == (192, 0, 192)
    assert old.matches(cold(OLD), tolerance=1e-3)
    assert new.matches(cold(NEW), tolerance=1e-3)
    assert new_again.matches(new)


def test_settings_of_how_adapters_apply_part_their_blocks_but_not_the_base_models(pods, odd_pod, lora):
    pods[0].ask(lora, OTHER_TEXT)
    pods[0].ask(None, OTHER_TEXT)
    odd_pod.load(lora)

    assert (odd_pod.ask(lora, OTHER_TEXT).cached, odd_pod.ask(None, OTHER_TEXT).cached) == (0, 192)


@pytest.mark.conformance
@pytest.mark.vllm("<0.33")
def test_kvpool_stands_down_where_vllm_applies_an_adapter_to_the_rest_of_its_batch(engines, tmp_path):
    process = engines.process(tmp_path / "socket")

    assert process.call("transfer_config", str(MODELS / "dense"), **engine_options("dense", **loras.OPTIONS)) is None
    assert "applies a LoRA adapter to requests that have none" in process.log()


@pytest.mark.conformance
def test_an_adapter_in_the_encoder_gets_the_pool_only_if_vllm_knows_its_images_by_its_path(engines, tmp_path):
    process = engines.process(tmp_path / "socket")
    options = engine_options("vision", **loras.OPTIONS, enable_tower_connector_lora=True)
    mend_loras(process)
    process.call("tests.engine.hybrid.by_release:schedule_as_for_a_gpu")
    names = {process.call("tests.engine.mishaps:name_of_image", named(path)) for path in ("old", "new")}

    built = process.call("transfer_config", str(MODELS / "vision"), **options)

    assert (built is None) == (len(names) == 1)
    assert ("by the adapter's name alone" in process.log()) == (built is None)
