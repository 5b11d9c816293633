"""How large a run is. The tiny one checks that every row works; its times mean nothing."""

from dataclasses import dataclass
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
KEYS_PER_CALL = 512
BLOCK_SIZES = {2 * MIB: "2 MiB", 64 * KIB: "64 KiB"}


@dataclass(frozen=True)
class Scale:
    name: str
    rounds: int
    hand_overs: int  # the rounds of those rows, each of which restarts a sidecar
    call_bytes: int
    pool_bytes: int
    turnovers: int  # of kvpool's pool, before anything is timed
    calls_per_round: int  # in the rows that move keys alone
    sidecar_blocks: tuple[int, int]
    records: tuple[int, int]
    memory_records: int
    announced_blocks: int
    busy_members: int
    busy_seconds: float  # of each round
    fleet: tuple[int, int]  # members, and the blocks of each
    pauses: tuple[float, ...]  # of the metaserver. In a long one, all sidecars give up their streams.
    recoveries: int  # the rounds of those rows
    slow_rounds: int  # of the rows in which each takes seconds
    idle_seconds: float
    sizing_blocks: tuple[int, ...]  # a small pool samples every key, however fast they come
    sizing_seconds: float  # of each turn
    adopted_blocks: int
    model: str
    cold_tokens: int
    warm_tokens: int
    peers: bool = True
    disk_dir: Path = Path(__file__).parents[1] / "build"


FULL = Scale(
    name="full",
    rounds=15,
    hand_overs=7,
    call_bytes=128 * MIB,
    pool_bytes=1024 * MIB,
    turnovers=20,
    calls_per_round=40,
    sidecar_blocks=(500_000, 5_000_000),
    records=(1_000_000, 10_000_000),
    memory_records=2_000_000,
    announced_blocks=1_000_000,
    busy_members=256,
    busy_seconds=1,
    fleet=(1000, 8192),
    pauses=(5, 12),
    recoveries=3,
    slow_rounds=5,
    idle_seconds=10,
    sizing_blocks=(8192, 1_000_000),
    sizing_seconds=1,
    adopted_blocks=5_000_000,
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    cold_tokens=124,
    warm_tokens=2000,
)
TINY = Scale(
    name="tiny",
    rounds=2,
    hand_overs=2,
    call_bytes=8 * MIB,
    pool_bytes=64 * MIB,
    turnovers=2,
    calls_per_round=2,
    sidecar_blocks=(5_000, 50_000),
    records=(40_000, 100_000),
    memory_records=40_000,
    announced_blocks=10_000,
    busy_members=16,
    busy_seconds=0.1,
    fleet=(8, 8192),
    pauses=(0.5,),
    recoveries=1,
    slow_rounds=1,
    idle_seconds=0.5,
    sizing_blocks=(8192,),
    sizing_seconds=0.05,
    adopted_blocks=40_000,
    model="dense",
    cold_tokens=60,
    warm_tokens=200,
)
