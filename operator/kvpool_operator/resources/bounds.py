"""Work out what a namespace's LimitRanges and ResourceQuotas allow one more container of a pod. No I/O.

The API server checks them after the webhook has run, so a container of ours that broke one would get the user's pod
refused. This follows its admission plugins LimitRanger and ResourceQuota.
"""

from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, NamedTuple

import msgspec

from kvpool_operator.kube.models import (
    LimitRangeItem,
    NamespaceRules,
    PodSpec,
    ResourceQuota,
    ResourceQuotaStatus,
    Scope,
    exact,
)

Side = Literal["requests", "limits"]

ZERO, UNLIMITED = Decimal(0), Decimal("Infinity")


class Ceiling(NamedTuple):
    amount: Decimal = UNLIMITED
    rule: str = ""  # such as "ResourceQuota team"


_NO_CEILING = Ceiling()


@dataclass
class Bounds:
    """For one resource."""

    least_request: Decimal = ZERO
    least_limit: Decimal = ZERO  # if there is a limit
    most_request: Ceiling = _NO_CEILING
    most_limit: Ceiling = _NO_CEILING
    ratio: Decimal = UNLIMITED  # of limit to request, at most
    quota: Decimal = UNLIMITED  # on the limits of all pods together
    default_request: Decimal | None = None
    default_limit: Decimal | None = None

    @property
    def caps_limits(self) -> bool:
        return min(self.most_limit.amount, self.ratio, self.quota).is_finite()


def written(name: str, value: Decimal) -> str:
    if name == "cpu":
        return f"{int(value * 1000)}m"
    mebibytes, rest = divmod(int(value), 1 << 20)
    return f"{mebibytes}Mi" if mebibytes and not rest else str(int(value))


def without_usage(rules: NamespaceRules) -> NamespaceRules:
    """The same rules, as if the namespace had no pods."""
    return rules._replace(quotas=[msgspec.structs.replace(each, status=ResourceQuotaStatus()) for each in rules.quotas])


def bounds_for(pod: PodSpec, rules: NamespaceRules) -> dict[str, Bounds]:
    """Return the bounds, by resource, of a container that is to run beside those that the pod has."""
    bounds: dict[str, Bounds] = defaultdict(Bounds)
    for limit_range in rules.limit_ranges:
        for item in limit_range.spec.limits or []:
            if item.type in ("Container", "Pod"):
                _add_range(bounds, item, pod, rule=f"LimitRange {limit_range.metadata.name}")
    for quota in rules.quotas:
        if all(_is_in(scope, pod) for scope in quota.scopes):
            _add_quota(bounds, quota, pod)
    return dict(bounds)


def _add_range(bounds: dict[str, Bounds], item: LimitRangeItem, pod: PodSpec, *, rule: str) -> None:
    def taken(side: Side, name: str) -> Decimal:
        return total(pod, side, name) if item.type == "Pod" else ZERO

    for name, least in item.min.items():
        each = bounds[name]
        each.least_limit = max(each.least_limit, exact(least) - taken("limits", name))
        each.least_request = max(each.least_request, exact(least) - taken("requests", name))
    for name, most in item.max.items():
        each = bounds[name]
        each.most_limit = min(each.most_limit, Ceiling(exact(most) - taken("limits", name), rule))
        each.most_request = min(each.most_request, Ceiling(exact(most) - taken("requests", name), rule))
    for name, ratio in item.max_limit_request_ratio.items():  # a pod keeps within a ratio if all its parts do
        each = bounds[name]
        each.ratio = min(each.ratio, exact(ratio))
        if taken("limits", name) > exact(ratio) * taken("requests", name):  # only an init container keeps it within
            each.most_request = each.most_limit = Ceiling(ZERO, rule)
    for name, default in item.default.items():
        bounds[name].default_limit = exact(default)
    for name, default in item.default_request.items():
        bounds[name].default_request = exact(default)


def _add_quota(bounds: dict[str, Bounds], quota: ResourceQuota, pod: PodSpec) -> None:
    rooms: list[tuple[Side, str, Decimal]] = []
    for key, hard in quota.spec.hard.items():
        side: Side = "limits" if key.startswith("limits.") else "requests"
        name = key.removeprefix(f"{side}.")
        if side == "limits":
            bounds[name].quota = min(bounds[name].quota, exact(hard))
        taken = exact(quota.status.used.get(key, 0)) + total(pod, side, name) + exact(pod.overhead.get(name, 0))
        rooms.append((side, name, exact(hard) - taken))
    if any(room < 0 and total(pod, side, name) for side, name, room in rooms):
        return  # it refuses the pod anyway. Should room appear this instant, the pod must have its sidecar.
    for side, name, room in rooms:
        each, ceiling = bounds[name], Ceiling(max(room, ZERO), f"ResourceQuota {quota.metadata.name}")
        if side == "limits":
            each.most_limit = min(each.most_limit, ceiling)
        else:
            each.most_request = min(each.most_request, ceiling)


def total(pod: PodSpec, side: Side, name: str) -> Decimal:
    """What the pod takes once it has started. Ours is its last init container, so it runs beside no other one."""
    if name in getattr(pod.resources, side):
        return exact(getattr(pod.resources, side)[name])
    running = pod.containers + [each for each in pod.init_containers if each.restart_policy == "Always"]
    return sum((exact(getattr(each.resources, side).get(name, 0)) for each in running), ZERO)


def _is_in(scope: Scope, pod: PodSpec) -> bool:
    """With a container of ours, no pod is BestEffort."""
    if scope.scope_name == "PriorityClass":
        listed, named = pod.priority_class_name in scope.values, bool(pod.priority_class_name)
        return {"In": listed, "NotIn": not listed, "Exists": named, "DoesNotExist": not named}[scope.operator]
    ends = pod.active_deadline_seconds is not None
    return {"Terminating": ends, "NotTerminating": not ends, "NotBestEffort": True}.get(scope.scope_name, False)


def quota_that_only_we_would_bring(pod: PodSpec, rules: NamespaceRules) -> str | None:
    """A pod with no resources is outside the scope NotBestEffort. Inside it, all its containers would need some."""
    stated = [pod.resources, *(container.resources for container in pod.all_containers)]
    if any(each.has_cpu_or_memory for each in stated):
        return None
    for quota in rules.quotas:
        scoped = any(scope.scope_name == "NotBestEffort" for scope in quota.scopes)
        computes = any(key.rpartition(".")[2] in ("cpu", "memory") for key in quota.spec.hard)
        if scoped and computes and all(_is_in(scope, pod) for scope in quota.scopes):
            return quota.metadata.name
    return None
