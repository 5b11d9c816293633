"""Pools, pods and members as the API server and the metaserver give them."""

from datetime import UTC, datetime
from pathlib import Path

import msgspec
import yaml

from kvpool_common.api.status import MemberStatus
from kvpool_operator.injection.inject import injected
from kvpool_operator.kube.models import Image, KVPool, LimitRange, NamespaceRules, Pod, ResourceQuota
from kvpool_operator.status.sharing import GRACE_SECONDS, SharingMonitor

ROOT = Path(__file__).parents[3]
CRD = yaml.safe_load((ROOT / "crds/kvpools.yaml").read_text())
SCHEMA = CRD["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
IMAGE = Image("registry.example/kvpool:1", "IfNotPresent")
NOW = 1_800_000_000


def with_defaults(value, schema):
    for name, field in schema.get("properties", {}).items():
        if name in value or "default" in field:
            given = value.get(name, field.get("default"))
            value = value | {name: with_defaults(given, field) if isinstance(given, dict) else given}
    return value


def pool(status=None, **spec):
    metadata = {"name": "chat", "namespace": "llm", "uid": "u1", "generation": 1}
    manifest = {"metadata": metadata, "spec": {"size": "1Gi"} | spec, "status": status or {}}
    return msgspec.convert(with_defaults(manifest, SCHEMA), KVPool)


def engine(name="vllm", **fields):
    return {"name": name, "image": "vllm/vllm-openai", "command": ["vllm", "serve", "m"]} | fields


def manifest(*containers, annotations=None, **spec):
    metadata = {"generateName": "chat-", "namespace": "llm", "labels": {"kvpool.io/pool": "chat"}}
    if annotations:
        metadata["annotations"] = {f"kvpool.io/{name}": value for name, value in annotations.items()}
    return {"metadata": metadata, "spec": {"containers": list(containers or [engine()])} | spec}


def moment(age):
    return datetime.fromtimestamp(NOW - age, UTC).isoformat()


def pod(name, of=None, *, base=None, sidecar=True, ready=True, age=3600, status=None, **metadata):
    """A running pod that was injected for the pool `of`."""
    made = base or manifest(engine(readinessProbe={"httpGet": {"port": 8000}}))
    made = injected(made, of or pool(), IMAGE) if sidecar else made
    condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": moment(age)}
    return msgspec.convert(
        {
            "metadata": made["metadata"] | {"name": name, "creationTimestamp": moment(age)} | metadata,
            "spec": made["spec"],
            "status": status or {"phase": "Running", "conditions": [condition]},
        },
        Pod,
    )


def member(name, **fields):
    return MemberStatus.model_validate({"name": name, "engines": 1, "fingerprint": "f"} | fields)


def lasting(pods, members, of=None):
    sharing = SharingMonitor()
    sharing.evaluate(of or pool(), pods, members, NOW - GRACE_SECONDS)
    return sharing.evaluate(of or pool(), pods, members, NOW)


def unscheduled(why):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "message": f"0/3 nodes: 3 Insufficient {why}."}]}


def limit_range(kind="Container", **item):
    made = {"metadata": {"name": "range"}, "spec": {"limits": [{"type": kind} | item]}}
    return NamespaceRules(limit_ranges=[msgspec.convert(made, LimitRange)])


def quota(hard, used=None, **spec):
    made = {"metadata": {"name": "team"}, "spec": {"hard": hard} | spec, "status": {"used": used or {}}}
    return NamespaceRules(quotas=[msgspec.convert(made, ResourceQuota)])


class FakeClock:
    seconds = 0

    def monotonic(self):
        return self.seconds

    def time(self):
        return NOW + self.seconds

    async def sleep(self, seconds):
        self.seconds += seconds
