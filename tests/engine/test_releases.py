"""The manual's table of releases is what the code does, and a build that lacks a name runs without the pool."""

import re

import pytest

from harness.engine.nursery import MODELS, REPOSITORY, EngineError, engine_options, nixl, prompt
from harness.engine.releases import RELEASE
from kvpool.protocol.notices import STOOD_DOWN, read_notices
from kvpool.vllm.releases import ADAPTERS

pytestmark = pytest.mark.conformance

HYBRID = {"model": "mamba2", "enable_prefix_caching": True}
EAGLE = {"method": "eagle", "model": str(MODELS / "dense"), "num_speculative_tokens": 2}
FEATURES = {
    "Dense models": {},
    "Sliding windows": {"model": "window"},
    "MLA": {"model": "mla"},
    "Hybrid models, with decode checkpoints": HYBRID,
    "Hybrid models, with periodic states": HYBRID | {"prefix_cache_retention_interval": 64},
    "Multimodal models": {"model": "vision"},
    "An fp8 cache": {"kv_cache_dtype": "fp8"},
    "Tensor and pipeline parallel, within a pod": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "Tensor parallel, over several pods": {"tensor_parallel_size": 2, "nnodes": 2},
    "Data parallel": {"data_parallel_size": 2},
    "Prefill and decode": {"kv_transfer_config": nixl("kv_consumer")},
    "LoRA adapters": {"enable_lora": True},
    "LoRA adapters, on a CPU": {"enable_lora": True},
    "Sleep mode": {"enable_sleep_mode": True},
    "N-gram drafts": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    "EAGLE drafts": {"speculative_config": EAGLE},
}


def table():
    """Return each feature's cells, by release."""
    page = re.sub(r"\[(.+?)\]\(.+?\)", r"\1", (REPOSITORY / "docs/releases.md").read_text())
    (_, *releases), *rows = (line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| "))
    return {feature: dict(zip(releases, cells, strict=True)) for feature, *cells in rows}


def test_the_table_has_each_feature_and_each_release():
    assert {feature: list(cells) for feature, cells in table().items()} == {each: list(ADAPTERS) for each in FEATURES}


@pytest.mark.parametrize("feature", FEATURES)
def test_the_table_says_whether_an_engine_with_a_feature_gets_the_pool(engines, tmp_path, feature):
    options = dict(FEATURES[feature])
    model, process = options.pop("model", "dense"), engines.process(tmp_path / "socket")
    if "speculative_config" in options:
        process.call("tests.engine.hybrid.by_release:schedule_as_for_a_gpu")
    if feature == "LoRA adapters":  # a GPU has other operators
        process.call("harness.engine.tweaks:mend_loras")
    if "enable_sleep_mode" in options:
        process.call("tests.engine.sleeping:install")

    try:
        built = process.call("transfer_config", str(MODELS / model), **engine_options(model, **options))
        found = "Yes" if "KVPoolConnector" in repr(built) else "No"
    except EngineError as error:  # the plugin has then tried without the pool too
        print(error)
        found = "n/a"

    assert found == table()[feature][RELEASE.rpartition(".")[0]]
    assert (STOOD_DOWN in read_notices(str(tmp_path / "socket"))) == (found == "No")


@pytest.mark.smoke
def test_a_build_that_lacks_a_hook_serves_without_the_pool_and_names_it(fleet, engines):
    sidecar = fleet.sidecar()
    hook = (
        "vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector:OffloadingConnector",
        "_max_loadable_tokens",
    )

    engine = engines.engine("dense", sidecar, prepare=lambda process: process.call("remove_name", *hook))

    assert engine.generate(prompt(40, seed=1), 2).reason == "length"
    assert f"This build of vLLM {RELEASE} lacks {'.'.join(hook)}." in read_notices(sidecar.socket)[STOOD_DOWN]
