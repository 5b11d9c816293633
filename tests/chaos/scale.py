"""What shows only in a large pool: how soon hits are back after a death, and whether memory stays level."""

import itertools
import os
import signal
import time

import numpy as np
import psutil

import kvpool
from harness.support import eventually
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet

_BLOCK_BYTES = 16  # each block holds its own hash
_BATCH = 4096
_ROUNDS = 3
# The lowest limits that the operator sets, less the pool itself.
_LIMITS_MIB = {"sidecar": 384, "metaserver": 2048}
_FILLS = (50, 250)  # of the whole pool. By the first, the queues and the allocator's arenas have their full size.
_LEVEL_WITHIN_MIB = 16  # the allocator alone varies by 10; this is under a byte for each block, by default


def _connect(sidecar):
    return kvpool.connect(sidecar.socket, fingerprint="scale", block_bytes=_BLOCK_BYTES)


def _hashes(start, stop):
    return np.arange(2 * start, 2 * stop).view("V16").tolist()


def _fill(pool, start, stop):
    for first in range(start, stop, _BATCH):
        hashes = _hashes(first, min(stop, first + _BATCH))
        eventually(lambda hashes=hashes: pool.save(hashes, b"".join(hashes)) == len(hashes))


def _hits(pool, number):
    hashes, out = _hashes(number, number + 1), bytearray(_BLOCK_BYTES)
    loaded = pool.load(hashes, out)
    assert not loaded or out == hashes[0], "a load has wrong bytes"
    return loaded


def _wait_until_listed(metaserver, blocks):
    eventually(lambda: metaserver.get("/v1/redundancy")["blocks"] == blocks, 120)


def measure_recovery(blocks):
    """These are figures to read, and fail nothing: they depend on the machine and on what else it runs."""
    with Fleet() as fleet:
        metaserver, full, peer = fleet.metaserver(), fleet.sidecar(size=size_for(blocks, _BLOCK_BYTES)), fleet.sidecar()
        fleet.wait_ready()
        with _connect(full) as local, _connect(peer) as remote:
            _fill(local, 0, blocks)
            unfetched = itertools.count(blocks - 1, -1)  # the last slots are the last to be listed again

            def daemon_dies():
                daemon = psutil.Process(full.daemon_pid())
                daemon.send_signal(signal.SIGKILL)
                eventually(lambda: not daemon.is_running())
                eventually(lambda: _hits(local, 0), 120)

            def metaserver_dies():
                number = next(unfetched)
                metaserver.kill()
                metaserver.start()
                eventually(lambda: _hits(remote, number), 120)

            for what, die, target in (("Local", daemon_dies, 3), ("Peer", metaserver_dies, 10)):
                times = []
                for _ in range(_ROUNDS):
                    fleet.wait_ready()
                    _wait_until_listed(metaserver, blocks)
                    started = time.monotonic()
                    die()
                    times.append(time.monotonic() - started)
                print(
                    f"{what} hits are back {', '.join(f'{each:.1f}' for each in times)} s after the "
                    f"{die.__name__.replace('_', ' ')}, with {blocks} blocks: "
                    f"{'within' if max(times) <= target else 'OVER'} {target} s (load average {os.getloadavg()[0]:.1f})"
                )


def check_memory(blocks):
    with Fleet() as fleet:
        daemons = {"metaserver": fleet.metaserver(), "sidecar": fleet.sidecar(size=size_for(blocks, _BLOCK_BYTES))}
        fleet.wait_ready()
        capacity, readings = blocks, []
        with _connect(daemons["sidecar"]) as pool:
            for start, stop in itertools.pairwise((0, *_FILLS)):
                _fill(pool, start * blocks, stop * blocks)
                capacity = daemons["sidecar"].get("/v1/classes")["capacityBlocks"]
                _wait_until_listed(daemons["metaserver"], capacity)
                readings.append({name: _memory_mib(daemon) for name, daemon in daemons.items()})
        assert "Starting it again" not in daemons["sidecar"].log(), "the daemon was restarted, which frees memory"
    for name, limit in _LIMITS_MIB.items():
        early, late = (reading[name] for reading in readings)
        print(f"The {name} has {early:.0f} MiB after {_FILLS[0]} times {capacity} blocks, {late:.0f} after {_FILLS[1]}")
        assert late < min(limit, early + _LEVEL_WITHIN_MIB), f"the {name}'s memory is not level, or over {limit} MiB"


def _memory_mib(daemon):
    """The least over a second, since a batch that is being worked on is no growth."""
    first, readings = psutil.Process(daemon.pid), []
    for _ in range(10):
        readings.append(sum(process.memory_info().rss for process in (first, *first.children(recursive=True))))
        time.sleep(0.1)
    return min(readings) / 2**20
