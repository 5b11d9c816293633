"""Engines share blocks exactly when their bytes would be the same. All use one sidecar, one after the other."""

import shutil

import numpy as np
import pytest

from harness.engine.nursery import MODELS, Engine, engine_options, prompt
from harness.support import eventually
from kvpool_cli.local.fleet import Fleet

TEXT = prompt(200, seed=1)
WEIGHTS = "model.safetensors"
OPTIONS = {"enable_prefix_caching": False}
PROBES = "tests.engine.fingerprint_probes"
LLAMA4 = {
    "model_type": "llama4_text",
    "architectures": ["Llama4ForCausalLM"],
    "vocab_size": 20000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "intermediate_size_mlp": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_hidden_layers": 4,
    "num_local_experts": 2,
    "interleave_moe_layer_step": 99,
    "max_position_embeddings": 65536,
    "initializer_range": 0.15,
    "floor_scale": 32,
    "no_rope_layers": [1, 0, 1, 0],
}


def fine_tune(folder, file=WEIGHTS):
    """Change one number in the middle of the weights, which a digest of samples would miss."""
    weights = np.memmap(folder / file, np.uint8, "r+")
    weights[len(weights) // 8 * 4] ^= 1
    weights.flush()


class Original:
    """A pool that holds the prompt as a plain engine saved it, from a model folder of the test's own."""

    def __init__(self, nursery, sidecar, folder):
        self.nursery, self.sidecar, self.folder = nursery, sidecar, folder
        shutil.copytree(MODELS / "dense", folder)
        self.cold, self.parts = self.run(folder)

    def start(self, model, *, first=(), **options):
        """`first` names a probe to call before the engine starts, and its arguments."""
        eventually(lambda: self.sidecar.get("/v1/status")["engines"] == 0)
        engine = self.nursery.process(self.sidecar, options.pop("env", None), Engine)
        if first:
            engine.call(f"{PROBES}:{first[0]}", *first[1:])
        engine.call(
            "start", str(MODELS / model), **engine_options(model, skip_tokenizer_init=True, **OPTIONS | options)
        )
        engine.wait_attached()
        return engine

    def run(self, model, **options):
        with self.start(model, **options) as engine:
            return engine.generate(TEXT), self.sidecar.get("/v1/status")["fingerprintParts"]


@pytest.fixture(scope="module")
def original(nursery, tmp_path_factory):
    with Fleet() as fleet:
        sidecar = fleet.sidecar()
        fleet.wait_ready()
        yield Original(nursery, sidecar, tmp_path_factory.mktemp("mount") / "model")


@pytest.mark.parametrize(
    ("part", "options"),
    [
        ("weights", {}),
        ("model", {"hf_overrides": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}}),
        ("dtype layout", {"dtype": "bfloat16", "block_size": 64}),  # its blocks have as many bytes as the original's
        ("hashing settings", {"env": {"PYTHONHASHSEED": "7"}, "additional_config": {"novelty": 1}}),
        ("salt environment", {"env": {"KVPOOL_SALT": "second", "VLLM_NOVELTY": "1"}}),
    ],
)
def test_an_engine_that_differs_misses_and_the_differing_part_is_named(original, part, options):
    if part == "weights":
        fine_tune(original.folder)

    answer, parts = original.run(original.folder if part == "weights" else "dense", **options)

    assert answer.cached == 0
    assert {name for name in parts if parts[name] != original.parts[name]} == set(part.split())


def test_the_same_model_hits_at_another_path_and_with_other_limits_but_not_under_a_cache_salt(original):
    with original.start("dense", max_model_len=512, max_num_seqs=2, served_model_name="other", seed=5) as engine:
        answer = engine.generate(TEXT)
        salted = [engine.generate(TEXT, salt=salt).cached for salt in ("a", "b", "a")]

    assert answer.cached == 192
    assert answer.matches(original.cold)
    assert salted == [0, 0, 192]


def test_weights_count_whatever_their_file_is_called(original, tmp_path):
    model = shutil.copytree(MODELS / "dense", tmp_path / "model")
    (model / WEIGHTS).rename(model / "checkpoint-500.safetensors")
    (model / "training_args.bin").touch()
    _, before = original.run(model)
    fine_tune(model, "checkpoint-500.safetensors")

    answer, after = original.run(model)

    assert answer.cached == 0
    assert before["weights"] != after["weights"]


def test_an_engine_whose_weights_are_replaced_neither_loads_nor_saves(original):
    with original.start("dense") as engine:
        before = original.sidecar.get("/v1/stats")
        engine.call("reload_weights", "model.layers.0.self_attn.v_proj.weight")
        first, second = engine.generate(TEXT), engine.generate(TEXT)
        engine.generate(prompt(200, seed=2))
        retired = before["bypassedRequests"]["engine_retired"] + 2  # the first request's step brings the news
        eventually(lambda: original.sidecar.get("/v1/stats")["bypassedRequests"]["engine_retired"] >= retired)

    after = original.sidecar.get("/v1/stats")
    assert (after["localHits"], after["saved"]) == (before["localHits"], before["saved"])
    assert first.matches(second)
    assert not first.matches(original.cold)
    assert "weights were replaced" in original.sidecar.get("/v1/status")["notices"]["stoodDown"]


def test_blocks_of_the_first_release_are_not_used(original):
    """It could save blocks that no longer held their bytes. Its format was 1."""
    assert original.parts["versions"].endswith("format 2")


def test_llama_4_shares_only_between_lengths_that_give_it_the_same_attention_temperature(original, tmp_path):
    with original.nursery.process() as process:
        process.call(f"{PROBES}:write_model", str(tmp_path), **LLAMA4)
    room = {"kv_cache_memory_bytes": 256 << 20}

    tuned, _ = original.run(tmp_path, max_model_len=40000, **room)
    plain, _ = original.run(tmp_path, max_model_len=32768, **room)
    asked, _ = original.run(tmp_path, override_generation_config={"attn_temperature_tuning": True}, **room)

    assert (plain.cached, asked.cached) == (0, 192)
    assert not plain.matches(tuned)
    assert asked.matches(tuned)


def test_a_harmless_setting_counts_for_a_model_from_outside_vllm_that_reads_it(original):
    foreign = {"first": ("register_model", "LlamaForCausalLM", "foreign_model:ForeignLlama")}

    _, one = original.run("dense", max_num_seqs=2, **foreign)
    answer, other = original.run("dense", max_num_seqs=3, **foreign)

    assert answer.cached == 0
    assert {name for name in one if one[name] != other[name]} == {"modelReads"}
    assert "max_num_seqs" in one["modelReads"]


def test_one_rank_and_two_share_though_loading_renames_the_cache_type_and_a_function_on_two_ends_that(original):
    renaming = {"first": ("rename_the_cache_dtype_while_loading", "bfloat16"), "dtype": "bfloat16", "block_size": 64}
    _, one = original.run("dense", **renaming)

    with original.start("dense", tensor_parallel_size=2, **renaming) as engine:
        before = engine.generate(TEXT)
        engine.call(f"{PROBES}:flip_weights")
        after = engine.generate(TEXT)
        again = engine.generate(TEXT)

    assert "cache bfloat16" in one["dtype"]
    assert before.cached == 192
    assert after.tokens == again.tokens != before.tokens
    assert again.cached == 0


class TestOnOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, original):
        with original.start("dense") as engine:
            yield engine

    def differing(self, engine, one, other, **both):
        ours, theirs = (engine.call(f"{PROBES}:parts_as_if", **both, **each) for each in (one, other))
        return {name for name in ours if ours[name] != theirs[name]}

    @pytest.mark.parametrize(
        ("both", "parts"),
        [
            ({}, set()),
            ({"layer_dtype": "nvfp4"}, {"gpu"}),
            ({"layer_dtype": "turboquant_k8v4"}, {"gpu"}),
            ({"quantization": "fp8"}, {"gpu"}),
        ],
    )
    def test_the_gpus_generation_counts_where_anything_is_quantized(self, engine, both, parts):
        assert self.differing(engine, {"capability": (8, 0)}, {"capability": (10, 0)}, **both) == parts

    def test_one_layers_encoding_and_heads_count(self, engine):
        assert self.differing(engine, {"layer_dtype": "fp8_e4m3"}, {"layer_dtype": "fp8_e5m2"}) == {"dtype"}
        assert self.differing(engine, {}, {"heads": 1}, portable=False) == {"layout"}

    def test_a_back_end_that_allows_no_connector_is_refused(self, engine):
        assert "does not support KV connectors" in engine.call(f"{PROBES}:refusal_if_the_back_end_allows_no_connector")

    @pytest.mark.parametrize(
        ("route", "counts"),
        [
            ("generate", False),
            ("reset_mm_cache", False),
            ("function", True),
            ("apply_model", True),
            ("update_config", True),
            ("unknown method", True),
            ("load_weights", True),
        ],
    )
    def test_every_call_that_could_change_the_weights_is_noticed(self, engine, route, counts):
        assert engine.call(f"{PROBES}:counts_as_a_change", route) is counts
