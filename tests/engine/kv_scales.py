"""Runs under the rig: writes a checkpoint that has scales for an fp8 cache, in the format of compressed-tensors."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


def write_checkpoint(model, folder, scale):
    shutil.copytree(model, folder)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(model / "model.safetensors")
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "config_groups": {},
        "kv_cache_scheme": _SCHEME,
    }
    for layer in range(config["num_hidden_layers"]):
        for name in ("k_scale", "v_scale"):
            weights[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor([scale])
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
