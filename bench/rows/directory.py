"""The metaserver: keys per CPU second, its memory, and how it grows."""

import functools
import itertools
from collections.abc import Callable, Iterator

from bench.results import OURS, Check, Row, interleave, require
from bench.rows.growth import growth_row, pause_row
from bench.scale import KEYS_PER_CALL, MIB, Scale
from bench.stores.base import Prefix
from bench.synthetic_members import LoadedMetaserver, loaded_metaserver
from bench.testbed import LMCACHE, MOONCAKE, PEERS, Testbed
from bench.usage import CpuMeter, bytes_beside_pool, cpu_seconds
from kvpool_sidecar.cache.reports import REPORT_KEYS

Trials = dict[str, Callable[[], float]]

_MEMBERS, _MOST_MEMBERS = 64, 256
_VALUE_BYTES = 64  # Mooncake lists no key without a value


def measure_speed(scale: Scale) -> Iterator[Row]:
    calls = scale.calls_per_round
    call_bytes = KEYS_PER_CALL * _VALUE_BYTES
    testbed = Testbed(scale, block_bytes=_VALUE_BYTES, call_bytes=call_bytes, pool_bytes=256 * MIB)
    with testbed, loaded_metaserver(_MEMBERS) as metaserver:
        metaserver.fill(_MEMBERS * KEYS_PER_CALL, per_call=KEYS_PER_CALL)
        metaserver.fill(scale.records[0], per_call=REPORT_KEYS)
        inserts: Trials = {OURS: functools.partial(_spent, metaserver, metaserver.insert, calls)}
        queries: Trials = {OURS: functools.partial(_spent, metaserver, metaserver.query, calls)}
        if scale.peers:
            inserts[MOONCAKE], queries[MOONCAKE] = _mooncake_trials(testbed, calls)
        absent = {LMCACHE: "not compared"} | testbed.absent
        for verb, trials in (("inserted", inserts), ("queried", queries)):
            spent = interleave(trials, scale.rounds)
            rates = {name: [calls * KEYS_PER_CALL / each / 1e6 for each in seconds] for name, seconds in spent.items()}
            title = f"Metaserver, keys {verb} per CPU second, {KEYS_PER_CALL} a call"
            yield Row(title, "million", rates, [], absent).against_best(PEERS, at_least=2)
        metaserver.check_records()


def measure_memory(scale: Scale) -> Iterator[Row]:
    with loaded_metaserver(_MOST_MEMBERS) as metaserver:
        empty = bytes_beside_pool(metaserver.process.pid)
        metaserver.fill(scale.memory_records, per_call=128)
        metaserver.check_records()
        per_record = (bytes_beside_pool(metaserver.process.pid) - empty) / metaserver.records
    yield Row(f"Metaserver, memory with {_MOST_MEMBERS} members and no records", "MB", {OURS: [empty / 1e6]})
    yield Row("The same, per owner record", "bytes", {OURS: [per_record]}, [Check(at_most=80)])


def measure_growth(scale: Scale) -> Iterator[Row]:
    with loaded_metaserver(_MEMBERS) as small, loaded_metaserver(_MEMBERS) as large:
        for metaserver, records in zip((small, large), scale.records, strict=True):
            metaserver.fill(_MEMBERS * KEYS_PER_CALL, per_call=KEYS_PER_CALL)
            metaserver.fill(records, per_call=REPORT_KEYS)
        for title, action in (("replaced", LoadedMetaserver.replace), ("queried", LoadedMetaserver.query)):
            trials = [
                functools.partial(_spent, metaserver, functools.partial(action, metaserver), scale.calls_per_round)
                for metaserver in (small, large)
            ]
            yield growth_row(f"Metaserver, CPU per key {title}", "records", scale.records, trials, scale)
        small.check_records()
        large.check_records()
        yield pause_row("Metaserver", [small.cpu, large.cpu])


def _spent(metaserver: LoadedMetaserver, action: Callable[[int], None], calls: int) -> float:
    return cpu_seconds(metaserver.cpu, lambda: action(KEYS_PER_CALL), times=calls)


def _mooncake_trials(testbed: Testbed, calls: int) -> tuple[Callable[[], float], Callable[[], float]]:
    client = testbed.mooncake(remote=False).source
    testbed.wait_ready()
    master = CpuMeter(testbed.mooncake_master.pid)

    def spent(method: str, prompts: Iterator[int]) -> float:
        prefixes = [Prefix(prompt, KEYS_PER_CALL) for prompt in itertools.islice(prompts, calls)]
        return cpu_seconds(master, lambda: require(client.call(method, prefixes), f"Mooncake's {method} fell short."))

    return functools.partial(spent, "save", itertools.count()), functools.partial(spent, "lookup", itertools.count())
