"""The objects that a pool owns. Equal pools give equal objects, so applying them twice changes nothing."""

from kvpool_operator.kube import names
from kvpool_operator.kube.models import (
    NO_RULES,
    Image,
    Json,
    KVPool,
    NamespaceRules,
    PodSpec,
    Quantity,
    ResourceRequirements,
    exact,
)
from kvpool_operator.resources import containers
from kvpool_operator.resources.bounds import bounds_for, without_usage, written
from kvpool_operator.resources.fitting import NoRoom, fitted

_REQUESTS: dict[str, Quantity] = {"cpu": "50m", "memory": "192Mi"}
_MEMORY_LIMIT = "2Gi"  # `status.metaserver_memory` warns when a pool outgrows it
# Under a quota, each limit is this share of it, within these ranges. The rest is for the engines.
_QUOTA_SHARE = 8
_QUOTA_LIMITS = {"cpu": ("200m", "1"), "memory": ("256Mi", _MEMORY_LIMIT)}
_PORTS = {"admin": names.METASERVER_ADMIN_PORT, "grpc": names.METASERVER_GRPC_PORT}


def token_secret(pool: KVPool, token: str) -> Json:
    return _owned(pool, "v1", "Secret", pool.token_name) | {"stringData": {"token": token}}


def metaserver_service(pool: KVPool) -> Json:
    ports = [
        {"name": port["name"], "port": port["containerPort"], "targetPort": port["name"]}
        for port in containers.daemon_ports(**_PORTS)
    ]
    return _owned(pool, "v1", "Service", pool.metaserver_name) | {"spec": {"selector": _labels(pool), "ports": ports}}


def metaserver_deployment(pool: KVPool, image: Image, rules: NamespaceRules = NO_RULES) -> Json:
    theirs = pool.spec.metaserver
    pod = {
        "containers": [_container(pool, image, rules)],
        "volumes": [containers.token_volume(pool, optional=False)],  # so no token means not Ready, which is noticed
        "imagePullSecrets": pool.spec.sidecar.image_pull_secrets,
        "nodeSelector": theirs.node_selector,
        "tolerations": theirs.tolerations,
        **_without_empty({"affinity": theirs.affinity, "priorityClassName": theirs.priority_class_name}),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
    }
    return _owned(pool, "apps/v1", "Deployment", pool.metaserver_name) | {
        "spec": {
            "replicas": 1,
            "revisionHistoryLimit": 1,
            # The old one serves until the new one does. It holds only hints, so a moment with two is harmless.
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "selector": {"matchLabels": _labels(pool)},
            "template": {"metadata": _marks(pool), "spec": pod},
        }
    }


def metaserver_resources(pool: KVPool, rules: NamespaceRules) -> Json:
    """They do not depend on how full a quota is, or each new pod of the namespace could restart the metaserver."""
    theirs = pool.spec.metaserver
    bounds = bounds_for(PodSpec(priority_class_name=theirs.priority_class_name), without_usage(rules))
    limits: dict[str, Quantity] = {"memory": _MEMORY_LIMIT}
    for name, (least, most) in _QUOTA_LIMITS.items():
        if name in bounds and bounds[name].quota.is_finite():
            limits[name] = written(name, min(max(bounds[name].quota / _QUOTA_SHARE, exact(least)), exact(most)))
    wanted = containers.overridden(ResourceRequirements(_REQUESTS, limits), theirs.resources)
    try:
        return fitted(wanted, bounds, floors={"cpu": "10m", "memory": "128Mi"})
    except NoRoom:  # the ReplicaSet then shows the rule that refuses its pod
        return wanted


def is_ours(existing: Json) -> bool:
    """Either mark will do, since the other may be the drift that is to be repaired."""
    metadata = existing["metadata"]
    return metadata.get("labels", {}).get(names.NAME_LABEL) == names.METASERVER or any(
        owner["kind"] == "KVPool" for owner in metadata.get("ownerReferences", [])
    )


def _container(pool: KVPool, image: Image, rules: NamespaceRules) -> Json:
    reclaim = pool.spec.reclaim
    return {
        "name": "metaserver",
        "image": image.name,
        "imagePullPolicy": image.pull_policy,
        "args": [
            "metaserver",
            *containers.daemon_flags(**_PORTS),
            "--dual-stack",
            f"--policy={reclaim.policy}",
            f"--owner-threshold={reclaim.owner_threshold}",
        ],
        "ports": containers.daemon_ports(**_PORTS),
        "startupProbe": _probe("/readyz", period=1, failures=120),
        "livenessProbe": _probe("/healthz", period=5, failures=3),
        "resources": metaserver_resources(pool, rules),
        "securityContext": containers.restricted(),
        "volumeMounts": [containers.mount("token", read_only=True)],
    }


def _probe(path: str, *, period: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": names.ADMIN_PORT_NAME},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _labels(pool: KVPool) -> dict[str, str]:
    return {names.NAME_LABEL: names.METASERVER, names.INSTANCE_LABEL: pool.metadata.name}


def _marks(pool: KVPool) -> Json:
    theirs = pool.spec.metaserver
    return _without_empty({"labels": theirs.labels | _labels(pool), "annotations": theirs.annotations})


def _without_empty(fields: Json) -> Json:
    """To apply an empty field would claim it, and undo what a policy or `kubectl rollout restart` has put there."""
    return {name: value for name, value in fields.items() if value}


def _owned(pool: KVPool, api_version: str, kind: str, name: str) -> Json:
    metadata = {
        "name": name,
        "namespace": pool.metadata.namespace,
        **_marks(pool),
        "ownerReferences": [pool.reference | {"controller": True}],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
