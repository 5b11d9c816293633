"""Move a container's requests and limits as little as it takes to meet its `bounds`. No I/O.

Invariant: a request that equals its limit stays equal to it, since a pod's class and its devices depend on that.
"""

from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from kvpool_operator.kube.models import Json, Quantity, exact
from kvpool_operator.resources.bounds import ZERO, Bounds, written

# Not a whole CPU: a static CPU manager would pin that to one hyperthread, or reject the pod for half a core.
CPU_LIMIT = "999m"

SCRATCH_SPACE, SCRATCH_BYTES = "ephemeral-storage", "256Mi"


class NoRoom(Exception):
    """The message names the rule, and by how much it falls short."""


class _Amounts(NamedTuple):
    request: Decimal
    limit: Decimal | None


def fitted(wanted: Json, bounds: Mapping[str, Bounds], *, floors: Mapping[str, Quantity]) -> Json:
    """`floors` has the least that the container can work with. Any other resource that it wants, it needs in full."""
    requests, limits = dict(wanted["requests"]), dict(wanted["limits"])
    for name, within in bounds.items():
        if name in requests or name in limits:
            start = _Amounts(exact((limits | requests)[name]), exact(limits[name]) if name in limits else None)
            floor = exact(floors[name]) if name in floors else start.limit or ZERO
        elif within.default_request is not None or within.default_limit is not None:
            start, floor = _in_place_of_default(name, within), ZERO
        elif name == SCRATCH_SPACE and within.ratio.is_finite():  # which refuses a container that states none
            start, floor = _Amounts(exact(SCRATCH_BYTES), exact(SCRATCH_BYTES)), ZERO
        else:
            continue
        for amounts, value in zip((requests, limits), _fit(name, start, floor, within), strict=True):
            if value is not None and (name not in amounts or exact(amounts[name]) != value):
                amounts[name] = written(name, value)
    return {"requests": requests, "limits": limits}


def _in_place_of_default(name: str, within: Bounds) -> _Amounts:
    """Left unnamed, the resource would be filled in with no regard for a quota. It might even be a GPU."""
    if name == SCRATCH_SPACE:
        return _Amounts(within.default_request or ZERO, within.default_limit)
    return _Amounts(ZERO, ZERO)


def _fit(name: str, start: _Amounts, floor: Decimal, within: Bounds) -> _Amounts:
    request, limit = start
    step = Decimal("0.001") if name == "cpu" else Decimal(1)
    ratio = Decimal(1) if request == limit else within.ratio
    if limit is None and (within.default_limit is not None or (within.caps_limits and name == "cpu")):
        limit = max(within.default_limit or exact(CPU_LIMIT), floor)
    if limit is not None:
        floor = min(floor, limit)
    least_limit = max(within.least_limit, floor)
    # CPU can be borrowed from idle neighbours. Memory cannot.
    least_request = max(within.least_request, ZERO if name == "cpu" else min(request, floor))
    if within.ratio.is_finite():  # under which neither may be 0
        least_request = max(least_request, step)

    request = max(request, least_request)
    if limit is not None:
        limit = min(max(limit, request, within.least_limit), within.most_limit.amount)
        if ratio == 1:
            request = limit = min(limit, within.most_request.amount)
        elif ratio.is_finite():  # a step to spare, since the API server divides in floating point
            limit = min(limit, (within.most_request.amount - step) * ratio) // step * step
            request = max(request, limit / ratio // step * step + step)
        request = min(request, limit)
    request = min(request, within.most_request.amount)

    if request < least_request or (limit is not None and limit < least_limit):
        needed = max(least_request, least_limit)
        ceiling = (
            within.most_limit if within.most_limit.amount < needed else min(within.most_request, within.most_limit)
        )
        raise NoRoom(
            f"{ceiling.rule} leaves {written(name, max(ceiling.amount, ZERO))} of {name} for the sidecar, which needs "
            f"{written(name, needed)}."
        )
    return _Amounts(request, limit)
