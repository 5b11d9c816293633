"""Tell the engines that differ because kvpool or vLLM is being upgraded from those that differ by mistake.

Both versions are in a fingerprint's part `versions`, as in "vLLM 0.36.0, format 2". Engines of two releases of vLLM
never share, and other parts may differ between them as a result. So only engines of one release are compared.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from kvpool_common.api.status import MemberStatus

Parts = Mapping[str, str]  # of a fingerprint

_FORMAT = re.compile(r"format (\d{1,9})$")
_RELEASE = re.compile(r"vLLM (\d[\w.]{0,63})")  # without what follows a plus, which names a build of it


def newest_format(fingerprints: Iterable[Parts]) -> int:
    return max((_format(parts) or 0 for parts in fingerprints), default=0)


def is_outdated(parts: Parts, newest: int) -> bool:
    """Whether it is of an earlier kvpool. A client other than vLLM's plugin has no format, and never is."""
    own = _format(parts)
    return own is not None and own < newest


def vllm_release(member: MemberStatus) -> str | None:
    found = _RELEASE.match(member.fingerprint_parts.get("versions", ""))
    return found[1] if found else None


def vllm_releases(members: Iterable[MemberStatus]) -> list[str]:
    """Return those that the members run, lowest first."""
    releases = {release for member in members if (release := vllm_release(member))}
    return sorted(releases, key=lambda release: ([int(number) for number in re.findall(r"\d+", release)], release))


def meant_to_share(members: Sequence[MemberStatus]) -> list[list[MemberStatus]]:
    """Return a group for each release of vLLM, without the members of an earlier kvpool.

    A client other than vLLM's plugin is counted with the highest release.
    """
    newest = newest_format(member.fingerprint_parts for member in members)
    current = [member for member in members if not is_outdated(member.fingerprint_parts, newest)]
    *_, highest = None, *vllm_releases(current)
    groups: dict[str | None, list[MemberStatus]] = {}
    for member in current:
        groups.setdefault(vllm_release(member) or highest, []).append(member)
    return list(groups.values())


def _format(parts: Parts) -> int | None:
    found = _FORMAT.search(parts.get("versions", ""))
    return int(found[1]) if found else None
