"""An engine that starts without kvpool starts with it, and says why where it cannot use the pool."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.engine.nursery import MODELS, REPOSITORY, EngineError, engine_options, nixl, prompt
from harness.support import eventually
from kvpool.protocol.notices import STOOD_DOWN, read_notices

BY_HAND = {"kv_connector": "KVPoolConnector", "kv_connector_module_path": "kvpool.vllm.connector", "kv_role": "kv_both"}
PROBES = "tests.engine.fingerprint_probes"
RECURRENT_ONLY = {
    "model_type": "mamba2",
    "vocab_size": 20000,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_heads": 4,
    "head_dim": 64,
    "state_size": 16,
    "n_groups": 1,
    "chunk_size": 32,
}


def multi(*children, **more):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": children, **more},
    }


@pytest.fixture
def socket_path(tmp_path_factory):
    return str(tmp_path_factory.mktemp("run") / "socket")


def configure(engines, socket_path, model="dense", env=None, **options):
    """Return the transfer configuration that vLLM builds from these arguments."""
    process = engines.process(socket_path, env)
    options = engine_options(model, skip_tokenizer_init=True, **options)
    return process.call("transfer_config", str(MODELS / model), **options)


@pytest.mark.parametrize(
    ("theirs", "env", "role", "on_failure"),
    [
        (nixl("kv_producer", engine_id="mine"), {}, "prefill", "recompute"),
        (nixl("kv_consumer", engine_id="mine"), {}, "decode", "fail"),
        (nixl("kv_both", engine_id="mine"), {}, "mixed", "recompute"),
        (multi(nixl("kv_consumer")) | {"engine_id": "mine"}, {"KVPOOL_ROLE": "mixed"}, "mixed", "recompute"),
    ],
)
def test_the_pool_comes_after_nixl_and_takes_its_role(engines, socket_path, theirs, env, role, on_failure):
    built = configure(engines, socket_path, env=env, kv_transfer_config=theirs)

    first, pool = built["kv_connector_extra_config"]["connectors"]
    assert (first["kv_connector"], pool["kv_connector"]) == ("NixlConnector", "KVPoolConnector")
    assert pool["kv_connector_extra_config"]["role"] == role
    assert (built["engine_id"], built["kv_role"]) == ("mine", theirs["kv_role"])
    assert built["kv_load_failure_policy"] == on_failure
    assert read_notices(socket_path) == {}


@pytest.mark.parametrize(
    ("cause", "options", "connector"),
    [
        (
            "ExampleConnector",
            {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
            "Example",
        ),
        (
            "OffloadingConnector",
            {
                "kv_transfer_config": multi(
                    nixl("kv_both"), {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
                )
            },
            "Multi",
        ),
        ("--kv-offloading-size", {"kv_offloading_size": 1}, "Offloading"),
        ("not a decoder that generates", {"runner": "pooling"}, None),
        ("--enable-prefix-caching", {"model": "mamba2", "enable_prefix_caching": False}, None),
        ("--weight-transfer-config", {"weight_transfer_config": {"backend": "nccl"}}, None),
        ("several pods", {"tensor_parallel_size": 2, "nnodes": 2}, None),
        ("Nothing tells which weights", {"model_weights": "org/model", "env": {"KVPOOL_SALT": "a name"}}, None),
        ("--worker-extension-cls", {"worker_extension_cls": "trainer.Extension"}, None),
        pytest.param("--monokernel", {"monokernel": True}, None, marks=pytest.mark.vllm(">=0.35")),
        pytest.param(
            "load_policy",
            {"kv_transfer_config": multi(nixl("kv_both"), load_policy="range_aware")},
            "Multi",
            marks=pytest.mark.vllm(">=0.36"),
        ),
        pytest.param(
            "load format model_share",
            {"model_share_config": {"peers": ["127.0.0.1:1"], "token": "of-the-test"}},
            None,
            marks=pytest.mark.vllm(">=0.36"),
        ),
        ("VLLM_KV_CACHE_LAYOUT", {"env": {"VLLM_KV_CACHE_LAYOUT": "LHBNC"}}, None),
        ("VLLM_KV_CACHE_LAYOUT", {"env": {"VLLM_KV_CACHE_LAYOUT": "BHLNC"}}, None),
        ("--prefix-match-unit", {"prefix_match_unit": 8, "enable_prefix_caching": False}, None),
        ("VLLM_BATCH_INVARIANT", {"env": {"VLLM_BATCH_INVARIANT": "1"}}, None),
        ("KVPOOL_ROLE", {"env": {"KVPOOL_ROLE": "both"}}, None),
        ("KVPOOL_DECODE_CHECKPOINTS", {"env": {"KVPOOL_DECODE_CHECKPOINTS": "-1"}}, None),
    ],
)
def test_the_plugin_stands_down_and_leaves_the_users_configuration(engines, socket_path, cause, options, connector):
    built = configure(engines, socket_path, **options)

    assert (built and built["kv_connector"]) == (connector and f"{connector}Connector")
    assert "KVPool" not in repr(built)
    assert cause in read_notices(socket_path)[STOOD_DOWN]


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("drafts", "cure"),
    [
        pytest.param({}, "Use vLLM 0.34 or later", marks=pytest.mark.vllm("<0.34")),
        pytest.param({}, None, marks=pytest.mark.vllm("==0.34.*")),
        pytest.param({"disable_lookahead_block_hashes": True}, "Remove disable_", marks=pytest.mark.vllm("==0.34.*")),
    ],
)
def test_an_eagle_draft_gets_the_pool_only_if_block_hashes_look_ahead(engines, socket_path, drafts, cure):
    process = engines.process(socket_path)
    process.call("tests.engine.hybrid.by_release:schedule_as_for_a_gpu")
    drafts = {"method": "eagle", "model": str(MODELS / "dense"), "num_speculative_tokens": 2, **drafts}
    options = engine_options("dense", skip_tokenizer_init=True, speculative_config=drafts)

    built = process.call("transfer_config", str(MODELS / "dense"), **options)

    if cure:
        assert built is None
        assert cure in read_notices(socket_path)[STOOD_DOWN]
    else:
        assert built["kv_connector"] == "KVPoolConnector"


def test_an_engine_starts_and_answers_under_a_setting_with_which_vllm_refuses_any_connector(engines, socket_path):
    stock = engines.engine("dense", wait=False)
    labelled = engines.engine("dense", socket_path, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    stock.end()

    assert labelled.generate(prompt(100, seed=1)).matches(stock.generate(prompt(100, seed=1)))
    assert "expandable_segments" in read_notices(socket_path)[STOOD_DOWN]
    assert labelled.log().count("kvpool is off") == 1


def test_a_model_whose_prompt_attends_both_ways_gets_no_pool(engines, socket_path, tmp_path):
    engines.process().call("write_config", str(tmp_path), "hrm_text", "HrmTextForCausalLM")

    assert configure(engines, socket_path, model=tmp_path, load_format="dummy") is None
    assert "depend on more than the tokens before them" in read_notices(socket_path)[STOOD_DOWN]


def test_the_pool_does_not_open_a_multimodal_engine_to_raw_embeddings(engines, socket_path, tmp_path):
    process = engines.process(socket_path)
    process.call("write_config", str(tmp_path), "paligemma", "PaliGemmaForConditionalGeneration")
    options = engine_options("dense", skip_tokenizer_init=True, load_format="dummy")

    assert process.call("accepts_raw_embeddings", str(tmp_path), **options) == ("KVPoolConnector", False)


@pytest.mark.vllm(">=0.36")
@pytest.mark.parametrize(("theirs", "reuses"), [(None, False), (nixl("kv_consumer"), True)])
def test_the_pool_does_not_let_chat_clients_send_token_ids_past_the_template(engines, socket_path, theirs, reuses):
    options = engine_options("dense", skip_tokenizer_init=True, kv_transfer_config=theirs)
    process = engines.process(socket_path)

    assert process.call(f"{PROBES}:reuses_a_clients_token_ids", str(MODELS / "dense"), **options) is reuses


@pytest.mark.parametrize(("layout", "refused"), [("BLHNC", True), ("LBHNC", False)])
def test_recurrent_layers_alone_get_no_pool_if_they_share_each_block(fleet, engines, tmp_path, layout, refused):
    sidecar = fleet.sidecar()
    engines.process().call(f"{PROBES}:write_model", str(tmp_path), **RECURRENT_ONLY)
    engine = engines.engine(tmp_path, sidecar, env={"VLLM_KV_CACHE_LAYOUT": layout}, enable_prefix_caching=True)

    assert engine.generate(prompt(100, seed=1)).reason == "length"
    if refused:
        eventually(lambda: "misplaces the pages" in read_notices(sidecar.socket).get(STOOD_DOWN, ""), seconds=60)
    else:
        engine.wait_attached()


def test_a_fault_of_the_users_own_is_raised_as_without_kvpool(engines, socket_path):
    with pytest.raises(EngineError, match="greater than the derived max_model_len"):
        configure(engines, socket_path, max_model_len=1 << 20)

    assert read_notices(socket_path) == {}


def test_on_another_vllm_release_the_configuration_is_left_alone(engines, socket_path):
    process = engines.process(socket_path)
    process.call("pretend_version", "0.30.0")

    assert process.call("transfer_config", str(MODELS / "dense"), **engine_options("dense")) is None
    assert read_notices(socket_path)[STOOD_DOWN] == "This is vLLM 0.30.0. Use an image with vLLM 0.31 to 0.36."


def test_the_plugin_stands_down_in_an_old_image_with_none_of_the_clients_dependencies(tmp_path, socket_path):
    (tmp_path / "vllm.py").write_text("__version__ = '0.8.5.post1'")
    environment = os.environ | {"PYTHONPATH": f"{REPOSITORY / 'client'}:{tmp_path}", "KVPOOL_SOCKET": socket_path}
    program = "from kvpool.vllm.plugin import register; register(); import sys; "
    program += "from kvpool.protocol import notices; print(notices.read_notices(sys.argv[1])); "
    program += "print(*(each.__file__ for name, each in sys.modules.items() if name.startswith('kvpool')), sep='\\n')"

    command = [sys.executable, "-S", "-c", program, socket_path]
    shown, *loaded = subprocess.check_output(command, env=environment, text=True).splitlines()

    assert "vLLM 0.8.5.post1" in shown
    for module in loaded:
        ast.parse(Path(module).read_text(), feature_version=(3, 8))


def test_a_connector_configured_by_hand_needs_no_plugin(fleet, engines):
    sidecar = fleet.sidecar()
    by_hand = BY_HAND | {"kv_connector_extra_config": {"socket": sidecar.socket}}
    engine = engines.engine("dense", kv_transfer_config=by_hand, enable_prefix_caching=False)
    engine.wait_attached()

    assert [engine.generate(prompt(100, seed=1)).cached for _ in range(2)] == [0, 96]
    assert engine.call("recomputes_failed_loads")


def test_by_hand_in_a_multi_connector_a_lost_block_is_recomputed_too(engines, socket_path):
    built = configure(engines, socket_path, kv_transfer_config=multi(nixl("kv_producer"), BY_HAND))

    assert len(built["kv_connector_extra_config"]["connectors"]) == 2
    assert built["kv_load_failure_policy"] == "recompute"


def test_a_wrong_setting_by_hand_is_an_error(engines, socket_path):
    by_hand = BY_HAND | {"kv_connector_extra_config": {"sync_load_budget_bytes": 1 << 20}}

    with pytest.raises(EngineError, match="no setting 'sync_load_budget_bytes'"):
        engines.engine("dense", socket_path, kv_transfer_config=by_hand)
