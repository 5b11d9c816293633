"""The objects that a pool owns. Equal pools give equal objects, so applying them twice changes nothing."""

from kvpool_operator.kube import names
from kvpool_operator.kube.models import Image, Json, KVPool, ResourceRequirements
from kvpool_operator.resources import containers

# `status.metaserver_memory` warns when a pool outgrows this limit.
_RESOURCES = ResourceRequirements(requests={"cpu": "50m", "memory": "192Mi"}, limits={"memory": "2Gi"})
_PORTS = {"admin": names.METASERVER_ADMIN_PORT, "grpc": names.METASERVER_GRPC_PORT}


def token_secret(pool: KVPool, token: str) -> Json:
    return _owned(pool, "v1", "Secret", pool.token_name) | {"stringData": {"token": token}}


def metaserver_service(pool: KVPool) -> Json:
    ports = [
        {"name": port["name"], "port": port["containerPort"], "targetPort": port["name"]}
        for port in containers.daemon_ports(**_PORTS)
    ]
    return _owned(pool, "v1", "Service", pool.metaserver_name) | {"spec": {"selector": _labels(pool), "ports": ports}}


def metaserver_deployment(pool: KVPool, image: Image) -> Json:
    pod = {
        "containers": [_container(pool, image)],
        "volumes": [containers.token_volume(pool, optional=False)],  # so no token means not Ready, which is noticed
        "imagePullSecrets": pool.spec.sidecar.image_pull_secrets,
        "nodeSelector": pool.spec.metaserver.node_selector,
        "tolerations": pool.spec.metaserver.tolerations,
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
            "template": {"metadata": {"labels": _labels(pool)}, "spec": pod},
        }
    }


def metaserver_resources(pool: KVPool) -> Json:
    return containers.overridden(_RESOURCES, pool.spec.metaserver.resources)


def is_ours(existing: Json) -> bool:
    """Either mark will do, since the other may be the drift that is to be repaired."""
    metadata = existing["metadata"]
    return metadata.get("labels", {}).get(names.NAME_LABEL) == names.METASERVER or any(
        owner["kind"] == "KVPool" for owner in metadata.get("ownerReferences", [])
    )


def _container(pool: KVPool, image: Image) -> Json:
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
        "resources": metaserver_resources(pool),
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


def _owned(pool: KVPool, api_version: str, kind: str, name: str) -> Json:
    metadata = {
        "name": name,
        "namespace": pool.metadata.namespace,
        "labels": _labels(pool),
        "ownerReferences": [pool.reference | {"controller": True}],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
