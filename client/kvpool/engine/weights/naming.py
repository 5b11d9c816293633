"""Name the weights that an engine has loaded. vLLM knows only their path, which two fine-tunes may share.

A hub model is named by its commit, a model in a bucket by its objects' versions, and a folder by every byte of its
files: a sample would miss a fine-tune that changed a few rows. Weights that none of these names are refused.

Files and objects are looked at before loading and again after it. If they differ, the engine may hold either.
"""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kvpool.engine.digests import digest
from kvpool.engine.stand_down import Unsupported
from kvpool.engine.weights import buckets
from kvpool.engine.weights.shared_digests import digest_files

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SUFFIXES = (*_WEIGHT_SUFFIXES, ".ckpt", ".json", ".npy", ".npz", ".pkl", ".py", ".yaml")
# What often lies beside a model, and is not loaded or cannot change its blocks.
_IGNORED_FOLDERS = (".", "original", "checkpoint-")
_IGNORED_FILES = ("chat_template.json", "generation_config.json", "optimizer.bin", "optimizer.pt", "tokenizer.json")

# The load formats that read the model's own files and nothing else, each with the kind of file that it picks.
# Others take weights from a daemon, a peer or a cache of their own.
_FILE_KINDS = {
    **dict.fromkeys(("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"), "usual"),
    **dict.fromkeys(("sharded_state", "runai_streamer_sharded"), "sharded"),
    **{name: name for name in ("dummy", "mistral", "pt")},
}
_LOADER_TUNING = (
    "concurrency",
    "distributed",
    "enable_multithread_load",
    "enable_weights_track",
    "memory_limit",
    "num_threads",
)


class WeightSource(NamedTuple):
    """Where one model's weights come from, and how the engine's loader picks them."""

    place: str  # a folder, a file, a bucket's URL or a name on the hub
    commit: str | None  # that the hub resolved the name to
    load_format: str
    loader_options: Mapping[str, Any]
    ignore_patterns: object
    random_inputs: tuple[object, ...]  # all that decides the weights, if they are random
    further_weights: str | None  # a field of the model's configuration by which it loads more from the hub

    @property
    def is_random(self) -> bool:
        return self.load_format == "dummy"


def check_named(sources: Sequence[WeightSource]) -> None:
    for source in sources:
        if source.load_format not in _FILE_KINDS:
            raise Unsupported(
                f"Nothing tells which weights the load format {source.load_format} delivers. "
                "Choose one that reads the model's own files, such as auto, to use the pool."
            )
        if not (source.is_random or source.commit or buckets.is_url(source.place) or _files(source)):
            raise _unnamed(source)
        if source.further_weights:
            raise Unsupported(
                f"The model's {source.further_weights} loads further weights, at whatever commit is the latest. "
                "Use a checkpoint that holds them all to use the pool."
            )


def stamp(sources: Sequence[WeightSource]) -> str:
    """Return a value that changes when one of a model's files or objects is written or replaced. Reads none."""
    return _stamp(sources, [_objects(source) for source in sources])


def identify(
    sources: Sequence[WeightSource], *, socket_path: str, earlier_stamp: str, stamped_before_loading: bool
) -> list[object]:
    """Name each source. For a folder this reads all of it, or waits while another engine on that socket does."""
    listings = [_objects(source) for source in sources]
    names = [_name(source, objects, socket_path) for source, objects in zip(sources, listings, strict=True)]
    changed = _stamp(sources, listings) != earlier_stamp
    if changed or (not stamped_before_loading and _last_change(sources, listings) > _process_start()):
        raise Unsupported("The model's files changed while the engine started. Restart it.")
    return names


def _name(source: WeightSource, objects: list[buckets.BucketObject], socket_path: str) -> object:
    if source.is_random:
        return "random", *source.random_inputs
    options = {key: value for key, value in source.loader_options.items() if key not in _LOADER_TUNING}
    selection = _FILE_KINDS[source.load_format], options, source.ignore_patterns
    if source.commit:
        return selection, source.place, source.commit
    if objects:  # with the URL, since a store need not make its ETags from the content
        return selection, source.place.rstrip("/"), objects
    if files := _files(source):
        return selection, digest_files(files, socket_path)
    raise _unnamed(source)


def _unnamed(source: WeightSource) -> Unsupported:
    return Unsupported(
        f"Nothing tells which weights lie at {source.place}. "
        "Load them from a folder, a bucket or a commit on Hugging Face to use the pool. "
        "If they are on Hugging Face, it did not say which commit: restart the engine once it answers."
    )


def _stamp(sources: Sequence[WeightSource], listings: list[list[buckets.BucketObject]]) -> str:
    return digest([[(s.st_ino, s.st_size, s.st_mtime_ns) for s in _statuses(sources)], listings])


def _last_change(sources: Sequence[WeightSource], listings: list[list[buckets.BucketObject]]) -> float:
    written = [each.written for objects in listings for each in objects]
    return max(written + [status.st_ctime for status in _statuses(sources)], default=0)


def _process_start() -> float:
    ticks_since_boot = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks_since_boot / os.sysconf("SC_CLK_TCK")


def _statuses(sources: Sequence[WeightSource]) -> list[os.stat_result]:
    return [file.stat() for source in sources for file in _files(source).values()]


def _objects(source: WeightSource) -> list[buckets.BucketObject]:
    if source.is_random or not buckets.is_url(source.place):
        return []
    objects = [each for each in buckets.list_objects(source.place) if _is_part(PurePosixPath(each.name))]
    if not any(each.name.endswith(_WEIGHT_SUFFIXES) for each in objects):
        raise _unnamed(source)
    return objects


def _files(source: WeightSource) -> dict[str, Path]:
    """Return the files that make up a local model, or none if its weights come from elsewhere."""
    if source.is_random:
        return {}
    root = Path(source.place)
    if root.is_file():
        return {"": root}
    files = {}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(_IGNORED_FOLDERS)]
        for name in names:
            if _is_part(PurePosixPath(name)):
                files[str(Path(folder, name).relative_to(root))] = Path(folder, name)
    return dict(sorted(files.items())) if any(name.endswith(_WEIGHT_SUFFIXES) for name in files) else {}


def _is_part(path: PurePosixPath) -> bool:
    if any(folder.startswith(_IGNORED_FOLDERS) for folder in path.parts[:-1]):
        return False
    return path.name.endswith(_SUFFIXES) and not path.name.startswith(".") and path.name not in _IGNORED_FILES
