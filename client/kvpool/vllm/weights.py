"""Name the weights that an engine has loaded. vLLM knows only their path, which two fine-tunes may share.

A hub model is named by its commit, and a folder by every byte of its files: a sample would miss a fine-tune that
changed a few rows.
"""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig

from kvpool.vllm.plugin import Unsupported

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SUFFIXES = (*_WEIGHT_SUFFIXES, ".json", ".py")
# What often lies beside a model, and is not loaded or cannot change its blocks.
_IGNORED_FOLDERS = (".", "original", "checkpoint-")
_IGNORED_FILES = ("chat_template.json", "generation_config.json", "optimizer.bin", "optimizer.pt", "tokenizer.json")
_READERS = 4


def check_named(config: VllmConfig, salt: str) -> None:
    for model in _models(config):
        if not (salt or _fixed_name(config, model) or _files(config, model)):
            raise Unsupported(
                f"Nothing tells which weights lie at {_source(model)}. "
                "Set spec.salt (KVPOOL_SALT) to a name for them, and change it whenever they change."
            )


def stamp(config: VllmConfig) -> str:
    """Return a value that changes when a model's file is written or replaced. Reads no file."""
    statuses = [file.stat() for model in _models(config) for file in _files(config, model).values()]
    return hashlib.sha256(repr([(s.st_ino, s.st_size, s.st_mtime_ns) for s in statuses]).encode()).hexdigest()


def identify(config: VllmConfig, *, stamp_before_loading: str) -> list[object]:
    """Name the model and its draft model. For a folder this reads all of it."""
    names: list[object] = []
    with ThreadPoolExecutor(_READERS, "kvpool-weights") as readers:
        for model in _models(config):
            files = _files(config, model)
            digests = dict(zip(files, readers.map(_digest, files.values()), strict=True))
            names.append(_fixed_name(config, model) or digests or _source(model))
    if stamp(config) != stamp_before_loading:
        raise Unsupported("The model's files changed while the engine started. Restart it.")
    return names


def _models(config: VllmConfig) -> list[ModelConfig]:
    draft = config.speculative_config and config.speculative_config.draft_model_config
    separate = draft and _source(draft) != _source(config.model_config)
    return [config.model_config, draft] if separate else [config.model_config]


def _source(model: ModelConfig) -> str:
    return str(model.model_weights or model.model)


def _fixed_name(config: VllmConfig, model: ModelConfig) -> str | None:
    if config.load_config.load_format == "dummy":
        return f"random, seed {model.seed}, {config.parallel_config.world_size} ranks"
    commit = getattr(model.revision, "resolved", None)
    from_hub = commit and not model.model_weights and config.load_config.load_format != "tensorizer"
    return f"{model.model}@{commit}" if from_hub else None


def _files(config: VllmConfig, model: ModelConfig) -> dict[str, Path]:
    """Return the files that make up a local model, or none if its weights come from elsewhere."""
    if config.load_config.load_format in ("dummy", "tensorizer"):
        return {}
    root = Path(_source(model))
    if root.is_file():
        return {"": root}
    files = {}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(_IGNORED_FOLDERS)]
        for name in names:
            if name.endswith(_SUFFIXES) and not name.startswith(".") and name not in _IGNORED_FILES:
                files[str(Path(folder, name).relative_to(root))] = Path(folder, name)
    return dict(sorted(files.items())) if any(name.endswith(_WEIGHT_SUFFIXES) for name in files) else {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
