"""Present one reading of the sidecar's counts: as the admin API's JSON, and as Prometheus metrics."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import Metric

from kvpool.protocol.bypass import Bypass
from kvpool_common.api.status import ClassCounts, Classes, Disk, Occupancy, Stats, Unwritten
from kvpool_common.serving.admin import counter, gauge, histogram
from kvpool_sidecar.cache.changes import DemotionCause
from kvpool_sidecar.cache.slots import RECLAIMABLE, RETAINED
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.disk.health import Health
from kvpool_sidecar.local_pool import Usage


class Readings(NamedTuple):
    usage: Usage
    counters: StatCounters
    engines: int
    allocated: bool
    joined: bool
    network: str | None  # that the NIXL agent uses, while it runs
    handed_over: int
    disk: Disk
    disk_health: Health


def occupancy(readings: Readings) -> Occupancy:
    usage = readings.usage

    def class_counts(blocks: int, block_class: int) -> ClassCounts:
        return ClassCounts(blocks=blocks, bytes=blocks * usage.block_bytes, evicted=usage.counts.evicted[block_class])

    return Occupancy(
        policy=usage.policy,
        block_bytes=usage.block_bytes,
        capacity_blocks=usage.capacity,
        free_blocks=usage.free,
        classes=Classes(
            retained=class_counts(usage.retained, RETAINED), reclaimable=class_counts(usage.reclaimable, RECLAIMABLE)
        ),
        disk=readings.disk,
    )


def stats(readings: Readings) -> Stats:
    blocks, counters, disk = readings.usage.counts, readings.counters, readings.disk_health
    return Stats(
        local_hits=blocks.local_hits,
        peer_hits=blocks.peer_hits,
        misses=counters[Stat.MISSES],
        saved=blocks.saved,
        dropped_saves=blocks.dropped_saves + counters[Stat.SAVES_DROPPED_BY_ENGINES],
        leased=readings.usage.leased,
        fetched_bytes=counters[Stat.FETCHED_BYTES],
        lookups=counters[Stat.LOOKUPS],
        checkpoints_admitted=blocks.checkpoints_admitted,
        checkpoints_withdrawn=blocks.checkpoints_withdrawn,
        checkpoint_hits=blocks.checkpoint_hits,
        handed_over=readings.handed_over,
        taken_over=blocks.taken_over,
        skipped_fetches=counters[Stat.SKIPPED_FETCHES],
        disk_hits=blocks.disk_hits,
        disk_written=disk.written,
        disk_unwritten={cause.value: disk.unwritten[cause] for cause in Unwritten},
        disk_damaged=disk.damaged,
        loaded_tokens=counters[Stat.LOADED_TOKENS],
        load_times=counters.loads.read(),
        fetch_times=counters.fetches.read(),
        bypassed_requests={cause.value: counters[cause] for cause in Bypass},
    )


def prometheus_metrics(readings: Readings) -> Iterator[Metric]:
    usage, counters = readings.usage, readings.counters
    totals, classes = stats(readings), dict(occupancy(readings).classes)
    yield gauge("blocks", "Resident blocks.", {name: c.blocks for name, c in classes.items()}, by="class")
    yield gauge("capacity_blocks", "Slots in the pool; 0 until it is first used.", usage.capacity)
    yield gauge("block_bytes", "The size of a slot.", usage.block_bytes)
    yield gauge("leased_blocks", "Slots that are being read or written.", usage.leased)
    yield gauge("engines", "Attached engines.", readings.engines)
    yield gauge("pool_allocated", "1 once the pool has its memory.", readings.allocated)
    yield gauge("metaserver_connected", "1 while the metaserver answers.", readings.joined)
    yield gauge("transport_up", "1 while the NIXL agent runs.", readings.network is not None)
    yield counter("evictions", "Evicted blocks.", {name: c.evicted for name, c in classes.items()}, by="class")
    demotions = {cause.value: usage.counts.demoted[cause] for cause in DemotionCause}
    yield counter("demotions", "Blocks made reclaimable.", demotions, by="cause")
    yield counter("promotions", "Blocks made retained again.", usage.counts.promoted)
    yield counter("hits", "Blocks loaded.", {"local": totals.local_hits, "peer": totals.peer_hits}, by="source")
    yield counter("misses", "Blocks asked for and not loaded.", totals.misses)
    yield counter("bypassed_requests", "Requests that could not search the pool.", totals.bypassed_requests, by="cause")
    yield counter("saved_blocks", "New blocks saved by engines.", totals.saved)
    yield counter("dropped_saves", "Blocks that could not be saved.", totals.dropped_saves)
    yield counter("fetched_bytes", "Bytes fetched from peers.", totals.fetched_bytes)
    yield counter("failed_fetches", "Pieces that a peer failed to supply.", counters[Stat.FAILED_FETCHES])
    yield counter("skipped_fetches", "Blocks that were computed rather than awaited.", totals.skipped_fetches)
    yield counter("loaded_tokens", "Tokens that engines loaded, and so did not compute.", totals.loaded_tokens)
    yield histogram("load_seconds", "An engine's copies from this pod's pool.", totals.load_times)
    yield histogram("fetch_seconds", "Fetches from peers into this pod's pool.", totals.fetch_times)
    yield counter("handed_over_blocks", "Blocks that other pods took from this one.", totals.handed_over)
    yield counter("taken_over_blocks", "Blocks taken from pods that were leaving.", totals.taken_over)
    checkpoints = {
        "admitted": totals.checkpoints_admitted,
        "withdrawn": totals.checkpoints_withdrawn,
        "hit": totals.checkpoint_hits,
    }
    yield counter("checkpoints", "Decode checkpoints.", checkpoints, by="event")
    errors = {
        "engine": counters[Stat.ENGINE_PROTOCOL_ERRORS],
        "peer": counters[Stat.PEER_PROTOCOL_ERRORS],
        "metaserver": counters[Stat.METASERVER_PROTOCOL_ERRORS],
    }
    yield counter("protocol_errors", "Malformed calls and answers, by their sender.", errors, by="from")
    yield from _disk_metrics(readings.disk, readings.disk_health, totals)


def _disk_metrics(disk: Disk, health: Health, totals: Stats) -> Iterator[Metric]:
    yield gauge("disk_blocks", "Blocks on the disk.", disk.blocks)
    yield gauge("disk_capacity_blocks", "What it can hold; 0 until an engine has attached.", disk.capacity_blocks)
    yield gauge("disk_size_bytes", "The disk's size; 0 if there is none.", disk.size)
    yield gauge("disk_write_rate_limit_bytes", "What may be written in a second, as a day's mean.", disk.write_rate)
    yield gauge("disk_healthy", "0 while the status names a trouble with the disk.", health.describe() is None)
    yield counter("disk_hits", "Those of the loaded blocks that came from a disk, here or at a peer.", totals.disk_hits)
    yield counter("disk_written_blocks", "Blocks written to the disk.", totals.disk_written)
    yield counter("disk_written_bytes", "The same, in bytes on the disk.", health.written_bytes)
    yield counter("disk_unwritten_blocks", "Blocks that were due and not written.", totals.disk_unwritten, by="cause")
    yield counter("disk_damaged_blocks", "Blocks that failed their check when read.", totals.disk_damaged)
