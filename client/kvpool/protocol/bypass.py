"""Why a request runs without searching the pool. Engines count these, and the values label the sidecar's metric."""

from enum import Enum


class Bypass(Enum):
    ENGINE_STARTING = "engine_starting"  # the weights are still being read for the fingerprint
    ENGINE_RETIRED = "engine_retired"
    SIDECAR_AWAY = "sidecar_away"
    OTHER_ORIGIN = "other_origin"  # it pulls from an engine that is not known to have the same model and adapter
    LORA_NOT_LOADED = "lora_not_loaded"  # its own first step loads its adapter
    LORA_CHANGED = "lora_changed"
    LORA_UNIDENTIFIED = "lora_unidentified"
