"""Pick the fields and variables that count by their value: those that `known` says do, and all that it lacks.

A factor is a setting's name with the digest of its value. One at its default is left out, since vLLM's version
stands for the defaults, and so is an unset variable.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from kvpool.engine.digests import digest
from kvpool.vllm.adapter.known import FINGERPRINTED, NESTED, QUANTIZED, Entry, Table
from kvpool.vllm.adapter.known.classified import Classified

Factors = dict[str, str]

# Kubernetes sets these for each Service that exists when a pod starts, and Services are often called vllm-something.
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)")
_SERVICE_URLS = ("tcp://", "udp://", "sctp://")


class Setting(NamedTuple):
    path: str  # from the top, such as cache_config.block_size
    value: Any
    is_default: bool
    entry: Entry | None

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def of_fields(config: object, known: Classified, *, quantized: bool) -> Factors:
    return {
        setting.path: digest(setting.value)
        for setting in settings(config, known)
        if _counts(setting.entry, quantized) and not setting.is_default
    }


def of_variables(
    environment: Mapping[str, str], declared: Collection[str], known: Classified, *, quantized: bool
) -> Factors:
    """`declared` are those of `vllm.envs`. Any other that starts with VLLM_ may be read by a patch or a plugin."""

    def concerns_vllm(name: str, value: str) -> bool:
        if name in known.variables or name in declared:
            return True
        is_link = _SERVICE_LINK.fullmatch(name) or (name.endswith("_PORT") and value.startswith(_SERVICE_URLS))
        return name.startswith("VLLM_") and not is_link

    return {
        name: digest(value)
        for name, value in environment.items()
        if concerns_vllm(name, value) and _counts(known.variables.get(name), quantized)
    }


def settings(config: object, known: Classified) -> list[Setting]:
    """Return the fields of a configuration, with those of its nested ones in their place."""
    return list(_walk(config, known.fields, "", set()))


def _walk(config: Any, tables: Mapping[str, Table], prefix: str, seen: set[int]) -> Iterator[Setting]:
    if id(config) in seen:  # an n-gram draft's model is the target's
        return
    seen.add(id(config))
    # A subclass inherits the entries of its base's fields, and its own fields have none.
    entries = next((tables[kind.__name__] for kind in type(config).__mro__ if kind.__name__ in tables), {})
    for field in dataclasses.fields(config):
        value, entry = getattr(config, field.name, None), entries.get(field.name)
        if entry is None or entry.classification is not NESTED:
            yield Setting(prefix + field.name, value, _is_default(field, value), entry)
        elif dataclasses.is_dataclass(value):
            yield from _walk(value, tables, f"{prefix}{field.name}.", seen)
        elif value is not None:
            yield Setting(prefix + field.name, value, False, None)


def _is_default(field: dataclasses.Field[Any], value: object) -> bool:
    declared: Any = field.default if hasattr(field.default, "default_factory") else field  # pydantic's Field has both
    if declared.default_factory in (dict, list, set):
        return not value
    # The result of any other factory may depend on the pod.
    return type(value) is type(declared.default) and (value == declared.default) is True


def _counts(entry: Entry | None, quantized: bool) -> bool:
    return entry is None or entry.classification is FINGERPRINTED or (entry.classification is QUANTIZED and quantized)
