"""Typed views of the Kubernetes objects that the operator reads. Each has only the fields that it needs."""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from kubernetes.utils import parse_quantity

Json = dict[str, Any]
Quantity = str | int


def exact(quantity: Quantity) -> Decimal:
    return Decimal(parse_quantity(quantity))


def amount(quantity: Quantity) -> float:
    return float(exact(quantity))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class KubeStruct(msgspec.Struct, frozen=True, rename="camel"):
    """Read from JSON with names in camel case. Fields that are not declared are skipped."""


class Image(NamedTuple):
    """The operator's own image, which metaservers and sidecars run too."""

    name: str
    pull_policy: str


class OwnerReference(KubeStruct, frozen=True):
    kind: str
    name: str


class ObjectMeta(KubeStruct, frozen=True):
    name: str = ""  # a pod that is being admitted may have only a prefix
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None

    @property
    def created(self) -> float:
        return self.creation_timestamp.timestamp() if self.creation_timestamp else 0


class ResourceClaim(KubeStruct, frozen=True):
    name: str
    request: str = ""


class ResourceRequirements(KubeStruct, frozen=True):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}

    @property
    def has_cpu_or_memory(self) -> bool:
        """Only these decide a pod's class."""
        return not {"cpu", "memory"}.isdisjoint(self.requests | self.limits)


class ContainerResources(ResourceRequirements, frozen=True):
    claims: list[ResourceClaim] = []


class ReclaimSpec(KubeStruct, frozen=True):
    policy: str
    owner_threshold: int


class SidecarSpec(KubeStruct, frozen=True):
    """Each field has the CRD's default here too, so that `injection.stamp` can tell which ones the user has set."""

    port: int = 7470
    image: str = ""
    image_pull_secrets: list[Json] = []
    resources: ResourceRequirements = ResourceRequirements()
    env: list[Json] = []
    security_context: Json = {}

    @property
    def ports(self) -> range:
        """Admin, gRPC, and eight for NIXL, which without its gate needs a new one each time that it starts again."""
        return range(self.port, self.port + 10)

    @property
    def nixl_ports(self) -> range:
        return self.ports[2:]


class MetaserverSpec(KubeStruct, frozen=True):
    resources: ResourceRequirements = ResourceRequirements()
    node_selector: dict[str, str] = {}
    tolerations: list[Json] = []
    affinity: Json = {}
    priority_class_name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class DiskSpec(KubeStruct, frozen=True):
    size: Quantity
    volume: dict[str, Json]  # the CRD allows exactly one source
    write_rate: Quantity | None = None

    @property
    def source(self) -> str:
        """Such as emptyDir."""
        return next(iter(self.volume))

    @property
    def claim_name(self) -> str | None:
        return self.volume.get("persistentVolumeClaim", {}).get("claimName")


class KVPoolSpec(KubeStruct, frozen=True):
    """The API server has filled in the CRD's defaults."""

    size: Quantity
    reclaim: ReclaimSpec
    decode_checkpoints: int
    salt: str | int
    sidecar: SidecarSpec
    metaserver: MetaserverSpec
    huge_page_size: str = ""
    hand_over_seconds: int | None = None
    disk: DiskSpec | None = None


class KVPool(KubeStruct, frozen=True):
    metadata: ObjectMeta
    spec: KVPoolSpec
    status: Json = {}

    @property
    def metaserver_name(self) -> str:
        return f"{self.metadata.name}-metaserver"

    @property
    def token_name(self) -> str:
        return f"{self.metadata.name}-kvpool-token"

    def condition(self, kind: str) -> Json:
        """As it is stored, or empty."""
        return next((found for found in self.status.get("conditions", []) if found["type"] == kind), {})

    @property
    def reference(self) -> Json:
        return {
            "apiVersion": "kvpool.io/v1alpha1",
            "kind": "KVPool",
            "name": self.metadata.name,
            "uid": self.metadata.uid,
        }


class SecurityContext(KubeStruct, frozen=True):
    run_as_user: int | None = None


class ContainerPort(KubeStruct, frozen=True):
    container_port: int
    name: str = ""


class VolumeMount(KubeStruct, frozen=True):
    mount_path: str


class EmptyDir(KubeStruct, frozen=True):
    medium: str = ""


class ClaimSource(KubeStruct, frozen=True):
    claim_name: str = ""


class Volume(KubeStruct, frozen=True):
    name: str
    empty_dir: EmptyDir = EmptyDir()
    persistent_volume_claim: ClaimSource = ClaimSource()


class Probe(KubeStruct, frozen=True):
    pass


class Container(KubeStruct, frozen=True):
    name: str
    ports: list[ContainerPort] = []
    volume_mounts: list[VolumeMount] = []
    resources: ContainerResources = ContainerResources()
    readiness_probe: Probe | None = None
    startup_probe: Probe | None = None
    restart_policy: str = ""


class PodSpec(KubeStruct, frozen=True):
    containers: list[Container] = []
    init_containers: list[Container] = []
    volumes: list[Volume] = []
    security_context: SecurityContext = SecurityContext()
    host_network: bool = False
    dns_policy: str = "ClusterFirst"
    termination_grace_period_seconds: int = 30
    active_deadline_seconds: int | None = None
    priority_class_name: str = ""
    resources: ResourceRequirements = ResourceRequirements()
    overhead: dict[str, Quantity] = {}

    @property
    def all_containers(self) -> list[Container]:
        return self.init_containers + self.containers

    @property
    def lacks_cluster_dns(self) -> bool:
        return self.dns_policy != "ClusterFirstWithHostNet" and (self.host_network or self.dns_policy != "ClusterFirst")


class PodCondition(KubeStruct, frozen=True):
    type: str
    status: str
    message: str = ""
    last_transition_time: datetime | None = None


class ContainerStateWaiting(KubeStruct, frozen=True):
    reason: str = ""


class ContainerStateTerminated(KubeStruct, frozen=True):
    reason: str = ""
    exit_code: int = 0
    finished_at: datetime | None = None


class ContainerState(KubeStruct, frozen=True):
    waiting: ContainerStateWaiting = ContainerStateWaiting()
    terminated: ContainerStateTerminated | None = None


class ContainerStatus(KubeStruct, frozen=True):
    name: str
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class PodStatus(KubeStruct, frozen=True):
    phase: str = "Pending"
    conditions: list[PodCondition] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(KubeStruct, frozen=True):
    metadata: ObjectMeta
    spec: PodSpec
    status: PodStatus = PodStatus()

    def condition(self, kind: str) -> PodCondition:
        return next((found for found in self.status.conditions if found.type == kind), PodCondition(kind, "Unknown"))


class ClaimSpec(KubeStruct, frozen=True):
    access_modes: list[str] = []
    volume_mode: str = "Filesystem"
    storage_class_name: str = ""
    resources: ResourceRequirements = ResourceRequirements()


class ClaimStatus(KubeStruct, frozen=True):
    phase: str = "Pending"


class Claim(KubeStruct, frozen=True):
    """A PersistentVolumeClaim, or the template of one."""

    metadata: ObjectMeta = ObjectMeta()
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()


class LimitRangeItem(KubeStruct, frozen=True):
    type: str
    min: dict[str, Quantity] = {}
    max: dict[str, Quantity] = {}
    default: dict[str, Quantity] = {}
    default_request: dict[str, Quantity] = {}
    max_limit_request_ratio: dict[str, Quantity] = {}


class LimitRangeSpec(KubeStruct, frozen=True):
    limits: list[LimitRangeItem] | None = None


class LimitRange(KubeStruct, frozen=True):
    metadata: ObjectMeta
    spec: LimitRangeSpec = LimitRangeSpec()


class Scope(KubeStruct, frozen=True):
    scope_name: str
    operator: str = "Exists"
    values: list[str] = []


class ScopeSelector(KubeStruct, frozen=True):
    match_expressions: list[Scope] = []


class ResourceQuotaSpec(KubeStruct, frozen=True):
    hard: dict[str, Quantity] = {}
    scopes: list[str] = []
    scope_selector: ScopeSelector = ScopeSelector()


class ResourceQuotaStatus(KubeStruct, frozen=True):
    used: dict[str, Quantity] = {}


class ResourceQuota(KubeStruct, frozen=True):
    metadata: ObjectMeta
    spec: ResourceQuotaSpec = ResourceQuotaSpec()
    status: ResourceQuotaStatus = ResourceQuotaStatus()

    @property
    def scopes(self) -> list[Scope]:
        return [*map(Scope, self.spec.scopes), *self.spec.scope_selector.match_expressions]


class NamespaceRules(NamedTuple):
    """What a namespace demands of its pods' resources."""

    limit_ranges: Sequence[LimitRange] = ()
    quotas: Sequence[ResourceQuota] = ()


NO_RULES = NamespaceRules()
