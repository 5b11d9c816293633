"""Find the settings that are harmless as a rule, but that the code of the loaded model reads.

The search is by name, in the source of the models' modules that a rank has imported. It finds too much rather than too
little. A read that `known.model_code` lacks makes the setting count, and so does any read by a model from outside vLLM.
"""

import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from vllm.config import VllmConfig

from kvpool.engine.digests import digest
from kvpool.engine.stand_down import Unsupported
from kvpool.vllm.adapter import factors
from kvpool.vllm.adapter.known import FINGERPRINTED, HARMLESS, Entry
from kvpool.vllm.adapter.known.classified import Classified
from kvpool.vllm.adapter.known.model_code import OTHER_READS

PACKAGES = ("vllm.model_executor.models", "vllm.model_executor.layers.rotary_embedding", "vllm.models")

_ATTRIBUTE = re.compile(r"""\.(\w+)|getattr\([^"'\n]*\n?[^"'\n]*["'](\w+)["']""")
_VARIABLE = re.compile(r"""(?:envs\.|(?:getenv\(|environ\.get\(|environ\[)\s*["'])([A-Z_][A-Z_0-9]+)""")
_GENERATION_CONFIG = "try_get_generation_config"


def names_read(source: str, known: Classified) -> set[str]:
    """Return what this source reads that the fingerprint would otherwise leave out."""
    attributes = {name for pair in _ATTRIBUTE.findall(source) for name in pair}
    variables = {
        name
        for name in _VARIABLE.findall(source)
        if name not in known.variables or known.variables[name].classification is HARMLESS
    }
    return attributes & {*known.harmless_fields, *OTHER_READS} | variables


def entry_for(name: str, module: str, known: Classified) -> Entry | None:
    if not module.startswith("vllm."):
        return None
    short = module.removeprefix("vllm.").removeprefix("model_executor.")
    return known.by_module[name].get(short) if name in known.by_module else known.in_any_model.get(name)


def of_loaded_code(config: VllmConfig, model_classes: list[type], known: Classified) -> factors.Factors:
    """Return the factors that the models' code adds. Code from outside vLLM is a factor itself."""
    foreign = {kind.__module__.partition(".")[0] for kind in model_classes} - {"vllm"}
    found: factors.Factors = {}
    names: set[str] = set()
    for module in _imported((*PACKAGES, *foreign)):
        source = Path(inspect.getfile(module)).read_text(encoding="utf-8")
        if not module.__name__.startswith("vllm."):
            found[module.__name__] = digest(source)
        for name in names_read(source, known):
            entry = entry_for(name, module.__name__, known)
            if entry is None and name == "secondary_weights":
                raise Unsupported(f"{module.__name__} loads further weights, and nothing tells which.")
            # A module that is listed as refused may be imported for another model. Its own never get this far.
            if entry is None or entry.classification is FINGERPRINTED:
                names.add(name)
    return found | {name: digest(_value(name, config, known)) for name in names}


def _imported(packages: tuple[str, ...]) -> Iterator[ModuleType]:
    prefixes = tuple(f"{package}." for package in packages)
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(prefixes) and (getattr(module, "__file__", None) or "").endswith(".py"):
            yield module


def _value(name: str, config: VllmConfig, known: Classified) -> object:
    model = config.model_config
    if name == _GENERATION_CONFIG:
        return model.try_get_generation_config()
    if name in ("max_model_len", "original_max_model_len"):
        return model.max_model_len, model.original_max_model_len  # -1 is fitted to the memory after the model read it
    values = [setting.value for setting in factors.settings(config, known) if setting.name == name]
    return values or os.environ.get(name)
