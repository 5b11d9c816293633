from enum import StrEnum

DEFAULT_OWNER_THRESHOLD = 3
MAX_MEMBERS = 1024


class Policy(StrEnum):
    LRU = "lru"
    TWO_CLASS = "two-class"
    KEEPER = "keeper"


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"
