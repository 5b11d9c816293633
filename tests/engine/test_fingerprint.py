"""Engines share blocks exactly when their bytes would be the same. All use one sidecar, one after the other."""

import json
import shutil

import numpy as np
import pytest

from kvpool_cli.fleet import Fleet
from tests.engine.harness import MODELS, prompt
from tests.support import eventually

TEXT = prompt(200, seed=1)
WEIGHTS = "model.safetensors"
OPTIONS = {"enable_prefix_caching": False}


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

    def start(self, model, **options):
        eventually(lambda: self.sidecar.get("/v1/status")["engines"] == 0)
        engine = self.nursery.engine(str(model), self.sidecar, **OPTIONS | options)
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
        ("hashing", {"env": {"PYTHONHASHSEED": "7"}}),
        ("salt", {"env": {"KVPOOL_SALT": "second"}}),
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


def write_adapter(folder, seed):
    tensors, data, random = {}, b"", np.random.default_rng(seed)
    for name, shape in (("A", (8, 128)), ("B", (128, 8))):
        raw = random.normal(0, 0.3, shape).astype("<f4").tobytes()
        key = f"base_model.model.model.layers.0.self_attn.v_proj.lora_{name}.weight"
        tensors[key] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    header = json.dumps(tensors).encode()
    (folder / "adapter_model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))


def test_an_adapter_replaced_at_its_path_gets_no_blocks_of_the_old_one(original, tmp_path):
    adapter = {"lora_name": "support", "lora_path": str(tmp_path)}
    with original.start("dense", enable_lora=True, max_lora_rank=8, dtype="bfloat16", block_size=64) as engine:
        base = engine.generate(TEXT)
        write_adapter(tmp_path, seed=1)
        old = engine.generate(TEXT, lora=adapter | {"lora_int_id": 1})
        write_adapter(tmp_path, seed=2)
        new = engine.generate(TEXT, lora=adapter | {"lora_int_id": 2})
        base_again = engine.generate(TEXT)

    assert (old.cached, new.cached, base_again.cached) == (0, 0, 192)
    assert len({tuple(answer.tokens) for answer in (base, old, new)}) == 3


def test_an_engine_whose_weights_are_replaced_neither_loads_nor_saves(original):
    with original.start("dense") as engine:
        before = original.sidecar.get("/v1/stats")
        engine.call("reload_weights", "model.layers.0.self_attn.v_proj.weight")
        first, second = engine.generate(TEXT), engine.generate(TEXT)
        engine.generate(prompt(200, seed=2))

    after = original.sidecar.get("/v1/stats")
    assert (after["localHits"], after["saved"]) == (before["localHits"], before["saved"])
    assert first.matches(second)
    assert not first.matches(original.cold)
    assert "weights were replaced" in original.sidecar.get("/v1/status")["notices"]["stoodDown"]
