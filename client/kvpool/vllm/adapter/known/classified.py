"""All tables of one release, and how an adapter derives its own from the shared ones or from a newer release's.

Invariant: a release's tables list exactly what its source has, so no entry outlives the code that it was judged by.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from kvpool.vllm.adapter.known import HARMLESS, Table, calls, fields, model_code, variables

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Classified:
    fields: Mapping[str, Table] = field(default_factory=dict)  # by the name of their class
    variables: Table = field(default_factory=dict)
    calls: Table = field(default_factory=dict)
    in_any_model: Table = field(default_factory=dict)
    by_module: Mapping[str, Table] = field(default_factory=dict)  # by the setting that the modules read

    @cached_property
    def harmless_fields(self) -> set[str]:
        tables = self.fields.values()
        return {name for entries in tables for name, entry in entries.items() if entry.classification is HARMLESS}

    def amended(self, rows: "Classified") -> "Classified":
        """Add `rows`. One whose name is listed already takes the place of that entry."""
        return Classified(
            fields=_merged(self.fields, rows.fields),
            variables=self.variables | rows.variables,
            calls=self.calls | rows.calls,
            in_any_model=self.in_any_model | rows.in_any_model,
            by_module=_merged(self.by_module, rows.by_module),
        )

    def without(
        self,
        *,
        classes: str = "",
        fields: Mapping[str, str] | None = None,
        variables: str = "",
        calls: str = "",
        in_any_model: str = "",
        by_module: Mapping[str, str] | None = None,
    ) -> "Classified":
        """Drop the entries of what a release lacks. Names are separated by white space."""
        return Classified(
            fields=_each_without(_without(self.fields, classes), fields or {}),
            variables=_without(self.variables, variables),
            calls=_without(self.calls, calls),
            in_any_model=_without(self.in_any_model, in_any_model),
            by_module=_each_without(self.by_module, by_module or {}),
        )


def _merged(tables: Mapping[str, Table], more: Mapping[str, Table]) -> dict[str, Table]:
    return {key: tables.get(key, {}) | more.get(key, {}) for key in {**tables, **more}}


def _without(entries: Mapping[str, _Value], names: str) -> dict[str, _Value]:
    dropped = set(names.split())
    if unlisted := sorted(dropped - entries.keys()):
        raise ValueError(f"{unlisted[0]} is dropped but not listed. Remove it from the names to drop.")
    return {name: entry for name, entry in entries.items() if name not in dropped}


def _each_without(tables: Mapping[str, Table], names: Mapping[str, str]) -> dict[str, Table]:
    left = {key: _without(tables.get(key, {}), names.get(key, "")) for key in {**tables, **names}}
    return {key: entries for key, entries in left.items() if entries}


SHARED = Classified(fields.FIELDS, variables.VARIABLES, calls.CALLS, model_code.IN_ANY_MODEL, model_code.BY_MODULE)
