"""Let a KVPool write a quantity as any pod may, such as `cpu: 0.5`. No I/O.

A CRD's field can take whole numbers and text, but not fractions as well. So the webhook turns those into text before
the schema is checked.
"""

import copy
import json
from decimal import Decimal

from kvpool_operator.kube.models import Json


class AmbiguousValue(Exception):
    """The message names the field and the cure."""


def with_fractions_as_text(manifest: Json) -> Json:
    """The manifest has not been checked yet. Whatever else is wrong with it is left for the schema to refuse."""
    manifest = copy.deepcopy(manifest)
    spec = _part(manifest, "spec")
    if isinstance(salt := spec.get("salt"), float | bool):  # 1.10 and 1.1 would become one salt
        raise AmbiguousValue(
            f"spec.salt was read as {json.dumps(salt)}, which may not be what you wrote. Put it in quotes."
        )
    for container in ("sidecar", "metaserver"):
        for side in ("requests", "limits"):
            amounts = _part(spec, container, "resources", side)
            amounts |= {
                name: f"{Decimal(repr(value)):f}" for name, value in amounts.items() if isinstance(value, float)
            }
    return manifest


def _part(value: Json, *path: str) -> Json:
    for name in path:
        found = value.get(name)
        value = found if isinstance(found, dict) else {}
    return value
