"""Tell `RankLoras` of each LoRA adapter that vLLM loads in this rank.

Every load passes `_load_adapter`: by `add_lora`, in place, or within a step. That method resolves the adapter's path to
a folder, from a hub if need be, just before it reads the files.

Data parallel ranks of a mixture of experts compute each other's tokens, with whichever adapter each has in the token's
slot. No rank knows what the others hold, so no adapter has a content there.
"""

import functools
import os
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from kvpool.engine.lora_content import LoraLoad
from kvpool.engine.weights.lora_files import FolderState, RankLoras
from kvpool.vllm.adapter import factors
from kvpool.vllm.adapter.expert_group import shares_experts
from kvpool.vllm.adapter.known import HARMLESS
from kvpool.vllm.adapter.known.classified import Classified

TAKE_REPORTS = "kvpool_take_lora_reports"  # a method that each rank gains, for `collective_rpc`

# Any other field that is set may deliver the weights another way, as tensors and tensorizer's options do.
_PLAIN_FIELDS = ("lora_name", "lora_int_id", "lora_path", "base_model_name", "load_inplace", "is_3d_lora_weight")

_on_folder: ContextVar[Callable[[str], None] | None] = ContextVar("kvpool_on_lora_folder", default=None)


class LoraWatcher:
    def __init__(self, config: VllmConfig, rank: int, known: Classified) -> None:
        self.loras = RankLoras(rank)
        self._config = config.lora_config  # kept, so that its id stays its own
        if self._config is None:
            return
        self._shares_experts = shares_experts(config)
        self._settings = {
            setting.path: setting.value
            for setting in factors.settings(self._config, known)
            if setting.entry is None or setting.entry.classification is not HARMLESS
        }
        _wrap_loader()
        _by_config[id(self._config)] = self

    def load(self, request: LoRARequest, load: Callable[[], Any]) -> Any:
        seen: list[FolderState | None] = []
        token = _on_folder.set(lambda folder: seen.append(self.loras.look_at(Path(folder))))
        try:
            adapter = load()
        finally:
            _on_folder.reset(token)
        _part_from_files(adapter)
        before = seen[0] if len(seen) == 1 and _is_plain(request) and not self._shares_experts else None
        is_local = before and os.path.abspath(before.folder) == os.path.abspath(os.path.expanduser(request.lora_path))
        in_memory = weakref.ref(adapter)
        self.loras.note_load(
            request.lora_int_id,
            request.lora_path,
            before,
            settings=[self._settings, request.is_3d_lora_weight],
            is_still_in_memory=None if is_local else lambda: in_memory() is not None,
        )
        return adapter


def _is_plain(request: LoRARequest) -> bool:
    fields = msgspec.structs.asdict(request)
    return all(value is None for name, value in fields.items() if name not in _PLAIN_FIELDS)


def _part_from_files(adapter: Any) -> None:
    """Unless vLLM has pinned or converted a tensor, it maps the file, and would follow a write there with no load."""
    for layer in adapter.loras.values():
        layer.lora_a, layer.lora_b = (
            tensor if tensor is None or tensor.is_pinned() else tensor.clone()
            for tensor in (layer.lora_a, layer.lora_b)
        )


_by_config: "weakref.WeakValueDictionary[int, LoraWatcher]" = weakref.WeakValueDictionary()


@functools.cache
def _wrap_loader() -> None:
    from vllm.lora import worker_manager
    from vllm.v1.worker.worker_base import WorkerBase

    manager_class = worker_manager.LRUCacheWorkerLoRAManager
    load, resolve = manager_class._load_adapter, worker_manager.get_adapter_absolute_path

    def load_adapter(manager: Any, lora_request: LoRARequest) -> Any:
        watcher = _by_config.get(id(manager.lora_config))  # None for another engine of this process, which has no pool
        theirs = functools.partial(load, manager, lora_request)
        return watcher.load(lora_request, theirs) if watcher else theirs()

    def resolve_and_tell(lora_path: str) -> str:
        folder: str = resolve(lora_path)
        if on_folder := _on_folder.get():
            on_folder(folder)
        return folder

    def take_reports(rank: Any) -> tuple[LoraLoad, ...]:
        watcher = _by_config.get(id(rank.lora_config))
        return watcher.loras.take_reports() if watcher else ()

    manager_class._load_adapter = load_adapter
    worker_manager.get_adapter_absolute_path = resolve_and_tell
    setattr(WorkerBase, TAKE_REPORTS, take_reports)
