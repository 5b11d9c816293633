"""Check that vLLM has the names that an adapter relies on.

A missing import fails by itself. These would fail in the middle of a request, or never: a hook that vLLM no longer
calls, or an attribute that it no longer reads. Standard library only, for any Python.
"""

from __future__ import annotations

import inspect
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable


def missing_names(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Each row has a module or a `module:Class`, and names in it that are separated by white space."""
    missing = []
    for path, names in rows:
        try:
            known = _names_in(pkgutil.resolve_name(path))
        except (ImportError, AttributeError):
            missing.append(path)
        else:
            missing += [f"{path}.{name}" for name in names.split() if name not in known]
    return missing


def _names_in(owner: object) -> set[str]:
    """Of a class, include the fields, and the attributes that its constructors mention."""
    names = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
    for kind in getattr(owner, "__mro__", ()):
        constructor = inspect.unwrap(kind.__init__)
        if inspect.isfunction(constructor):
            names.update(constructor.__code__.co_names)
    return names
