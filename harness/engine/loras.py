"""LoRA adapters for the rig's `dense` model. The seed alone decides an adapter's content."""

import json

import numpy as np

OPTIONS = {"enable_lora": True, "max_lora_rank": 8}

_RANK, _WIDTH = 8, 128


def write_lora(folder, seed, *, overwrite=False):
    """Replace the weights in one step, or with `overwrite` write into the file that is there."""
    tensors, data, random = {}, b"", np.random.default_rng(seed)
    for name, shape in (("A", (_RANK, _WIDTH)), ("B", (_WIDTH, _RANK))):
        raw = random.normal(0, 0.3, shape).astype("<f4").tobytes()
        key = f"base_model.model.model.layers.0.self_attn.v_proj.lora_{name}.weight"
        tensors[key] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)  # so that the tensors can be mapped
    folder.mkdir(exist_ok=True)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    if not config.exists():
        config.write_text(json.dumps({"r": _RANK, "lora_alpha": _RANK, "target_modules": ["v_proj"]}))
    written = weights if overwrite else folder / "next"
    written.write_bytes(len(header).to_bytes(8, "little") + header + data)
    written.replace(weights)
