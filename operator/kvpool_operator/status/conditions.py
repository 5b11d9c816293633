"""A pool's conditions. A reason is for programs and never changes; a message is for people."""

from enum import StrEnum
from typing import Literal, NamedTuple


class Reason(StrEnum):
    # Ready
    SERVING = "Serving"
    METASERVER_MEMORY_LOW = "MetaserverMemoryLow"
    METASERVER_STARTING = "MetaserverStarting"
    METASERVER_UNREACHABLE = "MetaserverUnreachable"
    APPLY_FAILED = "ApplyFailed"

    # Sharing, with nothing known to be wrong
    ALL_PODS_SHARING = "AllPodsSharing"
    DISK_NOT_INJECTED = "DiskNotInjected"
    DISK_UNHEALTHY = "DiskUnhealthy"
    SIDECAR_THROTTLED = "SidecarThrottled"
    DISK_WRITES_LIMITED = "DiskWritesLimited"
    NO_PODS = "NoPods"
    PODS_STARTING = "PodsStarting"
    ROLLOUT_IN_PROGRESS = "RolloutInProgress"
    UPGRADE_IN_PROGRESS = "UpgradeInProgress"

    # Sharing, for a fault. Of several, the first here gives the condition its reason.
    METASERVER_NOT_READY = "MetaserverNotReady"
    SIDECAR_NOT_INJECTED = "SidecarNotInjected"
    INSUFFICIENT_HUGEPAGES = "InsufficientHugepages"
    INSUFFICIENT_MEMORY = "InsufficientMemory"
    INSUFFICIENT_DISK = "InsufficientDisk"
    SIDECAR_NOT_STARTING = "SidecarNotStarting"
    SIDECAR_OUT_OF_MEMORY = "SidecarOutOfMemory"
    RESTART_NEEDED = "RestartNeeded"
    SIDECAR_NOT_JOINED = "SidecarNotJoined"
    PLUGIN_STOOD_DOWN = "PluginStoodDown"
    ENGINE_REFUSED = "EngineRefused"
    ENGINE_NOT_ATTACHED = "EngineNotAttached"
    TRANSPORT_UNAVAILABLE = "TransportUnavailable"
    HASH_SETTINGS_DIFFER = "HashSettingsDiffer"
    FINGERPRINTS_DIFFER = "FingerprintsDiffer"
    PEER_UNREACHABLE = "PeerUnreachable"

    # Events only
    CHECKPOINTS_OFF = "CheckpointsOff"
    RDMA_UNUSED = "RdmaUnused"
    HAND_OVER_FINISHED = "HandOverFinished"
    HAND_OVER_CUT_SHORT = "HandOverCutShort"


class Condition(NamedTuple):
    status: Literal["True", "False", "Unknown"]
    reason: Reason
    message: str
