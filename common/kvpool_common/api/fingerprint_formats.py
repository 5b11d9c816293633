"""Tell the engines of an earlier release of kvpool, which an upgrade leaves, from those that differ by mistake."""

import re
from collections.abc import Iterable, Mapping

Parts = Mapping[str, str]  # of a fingerprint

_FORMAT = re.compile(r"format (\d{1,9})$")


def newest_format(fingerprints: Iterable[Parts]) -> int:
    return max((_format(parts) or 0 for parts in fingerprints), default=0)


def is_outdated(parts: Parts, newest: int) -> bool:
    """A client other than vLLM's plugin has no format, and is never outdated."""
    own = _format(parts)
    return own is not None and own < newest


def _format(parts: Parts) -> int | None:
    found = _FORMAT.search(parts.get("versions", ""))
    return int(found[1]) if found else None
