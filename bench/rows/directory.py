"""The metaserver: keys per CPU second, the fleet that it carries, its memory, and how it grows."""

import functools
import itertools
from collections.abc import Callable, Iterator

from bench.arena import LMCACHE, MOONCAKE, PEERS, Arena
from bench.members import Crowd, crowd_of
from bench.results import OURS, Check, Row, interleave, require
from bench.rows.growth import growth_row, pause_row
from bench.scale import KEYS_PER_CALL, MIB, Scale
from bench.stores.base import Chain
from bench.usage import CpuMeter, bytes_beside_pool, cpu_seconds
from kvpool_sidecar.cache.changes import REPORT_KEYS
from kvpool_sidecar.directory.client import _MERGE_SECONDS

Trials = dict[str, Callable[[], float]]

_MEMBERS, _MOST_MEMBERS = 64, 256
_VALUE_BYTES = 64  # Mooncake lists no key without a value


def measure_speed(scale: Scale) -> Iterator[Row]:
    calls = scale.calls_per_round
    call_bytes = KEYS_PER_CALL * _VALUE_BYTES
    arena = Arena(scale, block_bytes=_VALUE_BYTES, call_bytes=call_bytes, pool_bytes=256 * MIB)
    with arena, crowd_of(_MEMBERS) as crowd:
        crowd.fill(_MEMBERS * KEYS_PER_CALL, per_call=KEYS_PER_CALL)
        crowd.fill(scale.records[0], per_call=REPORT_KEYS)
        inserts: Trials = {OURS: functools.partial(_spent, crowd, crowd.insert, calls)}
        queries: Trials = {OURS: functools.partial(_spent, crowd, crowd.query, calls)}
        if scale.peers:
            inserts[MOONCAKE], queries[MOONCAKE] = _mooncake_trials(arena, calls)
        absent = {LMCACHE: "not compared"} | arena.absent
        for verb, trials in (("inserted", inserts), ("queried", queries)):
            spent = interleave(trials, scale.rounds)
            rates = {name: [calls * KEYS_PER_CALL / each / 1e6 for each in seconds] for name, seconds in spent.items()}
            title = f"Metaserver, keys {verb} per CPU second, {KEYS_PER_CALL} a call"
            yield Row(title, "million", rates, [], absent).against_best(PEERS, at_least=2)
        pods = interleave({OURS: lambda: 0.5 / cpu_seconds(crowd.cpu, lambda: _one_busy_second(crowd))}, scale.rounds)
        crowd.check_records()
        yield Row("Metaserver, busy pods carried by half a core", "pods", pods)


def measure_memory(scale: Scale) -> Iterator[Row]:
    with crowd_of(_MOST_MEMBERS) as crowd:
        empty = bytes_beside_pool(crowd.metaserver.pid)
        crowd.fill(scale.memory_records, per_call=128)
        crowd.check_records()
        per_record = (bytes_beside_pool(crowd.metaserver.pid) - empty) / crowd.records
    yield Row(f"Metaserver, memory with {_MOST_MEMBERS} members and no records", "MB", {OURS: [empty / 1e6]})
    yield Row("The same, per owner record", "bytes", {OURS: [per_record]}, [Check(at_most=80)])


def measure_growth(scale: Scale) -> Iterator[Row]:
    with crowd_of(_MEMBERS) as small, crowd_of(_MEMBERS) as large:
        for crowd, records in zip((small, large), scale.records, strict=True):
            crowd.fill(_MEMBERS * KEYS_PER_CALL, per_call=KEYS_PER_CALL)
            crowd.fill(records, per_call=REPORT_KEYS)
        for title, action in (("replaced", Crowd.replace), ("queried", Crowd.query)):
            trials = [
                functools.partial(_spent, crowd, functools.partial(action, crowd), scale.calls_per_round)
                for crowd in (small, large)
            ]
            yield growth_row(f"Metaserver, CPU per key {title}", "records", scale.records, trials, scale)
        small.check_records()
        large.check_records()
        yield pause_row("Metaserver", [small.cpu, large.cpu])


def _spent(crowd: Crowd, action: Callable[[int], None], calls: int) -> float:
    return cpu_seconds(crowd.cpu, lambda: action(KEYS_PER_CALL), times=calls)


def _one_busy_second(crowd: Crowd) -> None:
    """Five requests of 2,048 tokens, each located and fetched, and reports as often as a sidecar sends small ones."""
    for _ in range(10):
        crowd.query(128)
    for _ in range(reports := round(1 / _MERGE_SECONDS)):
        crowd.replace(800 // reports)
    for _ in range(4):
        crowd.send_status()


def _mooncake_trials(arena: Arena, calls: int) -> tuple[Callable[[], float], Callable[[], float]]:
    client = arena.mooncake(remote=False).source
    arena.wait_ready()
    master = CpuMeter(arena.mooncake_master.pid)

    def spent(method: str, prompts: Iterator[int]) -> float:
        chains = [Chain(prompt, KEYS_PER_CALL) for prompt in itertools.islice(prompts, calls)]
        return cpu_seconds(master, lambda: require(client.call(method, chains), f"Mooncake's {method} fell short."))

    return functools.partial(spent, "save", itertools.count()), functools.partial(spent, "lookup", itertools.count())
