"""Runs under the rig: lists what the installed vLLM has, for comparison with `kvpool.vllm.adapter.known`."""

import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

import vllm
from vllm import envs
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvpool.vllm.adapter import model_reads
from kvpool.vllm.connector import KVPoolConnector

KNOWN = KVPoolConnector.config_reader.known
_OTHER_DEVICES = {"amd", "xpu"}
_READERS = ("getenv", "environ.get", "environ.pop", "environ.setdefault")


@functools.cache
def _sources():
    root = Path(vllm.__file__).parent
    return {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
        for path in root.rglob("*.py")
    }


def _on_our_devices(module):
    return not _OTHER_DEVICES & set(module.split("."))


def fields():
    """Of every dataclass in `vllm.config`, by its name."""
    names = [found.name for found in pkgutil.iter_modules(vllm.config.__path__, "vllm.config.")]
    return {
        kind.__name__: {field.name for field in dataclasses.fields(kind)}
        for name in names
        for kind in vars(importlib.import_module(name)).values()
        if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind.__module__ == name
    }


def variables():
    """Return the variables that vLLM reads by a fixed name, and the modules that compute a name."""
    fixed, computing = set(envs.environment_variables), set()
    for module, source in _sources().items():
        if "environ" not in source and "getenv" not in source:
            continue
        nodes = list(ast.walk(ast.parse(source)))
        constants = {
            ast.unparse(node.targets[0]): node.value
            for node in nodes
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        }
        for key in filter(None, map(_key_read, nodes)):
            key = constants.get(ast.unparse(key), key)
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                fixed.add(key.value)
            else:
                computing.add(module)
    return fixed, computing


def _key_read(node):
    if isinstance(node, ast.Call) and node.args and isinstance(node.func, ast.Attribute | ast.Name):
        return node.args[0] if ast.unparse(node.func).endswith(_READERS) else None
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return node.slice if ast.unparse(node.value).endswith("environ") else None
    if isinstance(node, ast.Compare):
        return node.left if ast.unparse(node.comparators[0]).endswith("environ") else None
    return None


def reads_of_models():
    """Return each setting that a model's module reads, with that module and whether the read has a verdict."""
    return [
        (name, module, model_reads.entry_for(name, module, KNOWN) is not None)
        for module, source in _sources().items()
        if f"{module}.".startswith(tuple(f"{package}." for package in model_reads.PACKAGES)) and _on_our_devices(module)
        for name in model_reads.names_read(source, KNOWN)
    ]


def calls():
    """The CPU's worker has every method of the GPU's."""
    methods = inspect.getmembers(CPUWorker, inspect.isfunction) + inspect.getmembers(
        WorkerWrapperBase, inspect.isfunction
    )
    return {name for name, _ in methods if not name.startswith("_")}


def modules_that_look_for_a_connector():
    """Outside the connectors themselves, and the configuration, whose refusals the plugin catches."""
    words = ("kv_transfer_config", "has_kv_transfer_group", "supports_kv_connector")
    return {
        module.removeprefix("vllm.")
        for module, source in _sources().items()
        if any(word in source for word in words)
        and _on_our_devices(module)
        and not module.startswith(("vllm.distributed.kv_transfer", "vllm.config"))
        and "rocm" not in module
    }
