"""The faults. Each is a generator that does harm, yields the seconds to wait, and undoes what only it can undo.

One that ends before its first yield found no victim, and does not count.
"""

import shutil
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import psutil

from harness.network import USUAL_RATE
from kvpool.protocol.layout import PAGE_BYTES
from tests.chaos.rig import NIXL_PORTS, Client
from tests.chaos.volumes import cut_short, flip_bits

SUPERVISOR, DAEMON, AGENT = range(3)  # how far each is below a sidecar's first process


class Kind(NamedTuple):
    name: str
    weight: float  # lower for those that cost a restart's CPU
    victims: list
    inflict: object


def kinds_for(rig):
    sidecars, metaserver, clients = rig.sidecars, [rig.metaserver], rig.clients
    parts = {
        "supervisor": (sidecars, SUPERVISOR),
        "daemon": (sidecars, DAEMON),
        "agent": (sidecars, AGENT),
        "metaserver": (metaserver, 0),
        "client": (clients, 0),
    }
    kinds = [
        Kind("kill daemon", 4, sidecars, partial(_kill_child, DAEMON)),
        Kind("kill agent", 5, sidecars, partial(_kill_child, AGENT)),
        Kind("kill supervisor", 1, sidecars, _kill_and_start),
        Kind("kill metaserver", 1.5, metaserver, _kill_and_start),
        Kind("kill client", 7, clients, _kill_client),
        Kind("terminate sidecar", 0.7, sidecars, _terminate_and_start),
        Kind("replace sidecar", 1, sidecars, partial(_kill_and_start, meanwhile=_remove_pool)),
        Kind("damage pool file", 0.7, sidecars, partial(_kill_and_start, meanwhile=_damage_pool)),
        Kind("damage disk file", 2, [rig.volume], partial(_harm_a_file, _damage_anywhere)),
        Kind("cut disk file short", 2, [rig.volume], partial(_harm_a_file, cut_short)),
        Kind("start all in any order", 0.2, [rig], start_in_any_order),
    ]
    for part, (victims, depth) in parts.items():
        weight = {"supervisor": 2, "metaserver": 2, "client": 9}.get(part, 6)
        kinds.append(Kind(f"freeze {part}", weight, victims, partial(_freeze, rig, depth)))
        kinds.append(Kind(f"slow down {part}", weight * 0.7, victims, partial(_stutter, rig, depth)))
    if rig.metaserver.host:
        hosts = [node.host for node in rig.nodes]
        kinds += [
            Kind("cut off host", 5, hosts, partial(_drop, "cut", [""])),
            Kind("cut off gRPC", 4, hosts, partial(_drop, "cut_grpc", _both_ways("7471"))),
            Kind("cut off NIXL", 5, hosts[1:], partial(_drop, "cut_nixl", _both_ways(NIXL_PORTS))),
            Kind("lose packets", 6, hosts, partial(_drop, "loss", ["numgen random mod 100 < 15"])),
            Kind("slow down link", 6, hosts, _throttle),
        ]
    return kinds


def start_in_any_order(rig, random):
    for node in rig.nodes:
        node.kill()
    for part in random.sample([*rig.nodes, *rig.clients], len(rig.nodes) + len(rig.clients)):
        if not (part.process if isinstance(part, Client) else part.daemon.started):
            part.start()
            yield random.uniform(0, 0.6)


def _duration(random):
    """Mostly short. Some outlast the timers: for a frozen child, a peer's lease, a stuck READ and a silent member."""
    return random.uniform(*random.choices([(0.05, 1.5), (1.5, 7), (7, 22)], [80, 17, 3])[0])


def process_of(victim, depth):
    """The victim's first process, or its child or grandchild."""
    with suppress(psutil.NoSuchProcess, IndexError):
        first = victim.process.poll() is None if isinstance(victim, Client) else victim.daemon.running
        if first:
            process = psutil.Process(victim.process.pid if isinstance(victim, Client) else victim.daemon.pid)
            for _ in range(depth):
                process = process.children()[0]
            return process if process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED) else None
    return None


def _kill_child(depth, node, random):
    with suppress(psutil.NoSuchProcess):
        if process := process_of(node, depth):
            process.kill()
            yield 0


def _kill_client(client, random):
    if client.process.poll() is None:
        client.kill()
        yield random.uniform(0, 1)
        client.start()


def _kill_and_start(node, random, meanwhile=None):
    if node.daemon.started:
        node.kill()
        if meanwhile:
            meanwhile(node.daemon, random)
        yield random.uniform(0, 1)
        if not node.daemon.started:
            node.start()


def _terminate_and_start(node, random):
    if node.daemon.started:
        pid = node.daemon.pid
        node.daemon.terminate()
        yield 0
        while node.daemon.running and node.daemon.pid == pid:
            yield 0.1
        if not node.daemon.started:
            node.start()


def _remove_pool(sidecar, random):
    shutil.rmtree(sidecar.pool_dir, ignore_errors=True)


def _damage_pool(sidecar, random):
    with suppress(FileNotFoundError), (sidecar.pool_dir / "pool").open("r+b") as file:
        file.seek(random.choice([0, PAGE_BYTES]))
        file.write(random.choice([bytes, random.randbytes])(2 * PAGE_BYTES))


def _harm_a_file(harm, volume, random):
    if files := volume.files():
        with suppress(FileNotFoundError):
            harm(random.choice(files), random)
        yield 0


def _damage_anywhere(file, random):
    """The first two pages are the header and the table."""
    size = max(1, file.stat().st_size)
    flip_bits(file, [random.randrange(2 * PAGE_BYTES), *(random.randrange(size) for _ in range(8))])


@contextmanager
def _excused(rig, victim):
    """The time that a client is frozen for is not its sidecar's fault."""
    rows = [victim.number] if isinstance(victim, Client) else []
    rig.board["freezes"][rows] += 1
    yield
    rig.board["freezes"][rows] += 1


def _stop_for(process, seconds):
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        yield seconds
        process.resume()


def _freeze(rig, depth, victim, random):
    if process := _process_to_stop(rig, victim, depth):
        with _excused(rig, victim):
            yield from _stop_for(process, _duration(random))


def _stutter(rig, depth, victim, random):
    if process := _process_to_stop(rig, victim, depth):
        with _excused(rig, victim):
            for _ in range(1 + int(_duration(random) * 4)):
                yield from _stop_for(process, random.uniform(0.05, 0.4))
                yield 0.02


def _process_to_stop(rig, victim, depth):
    is_excused = isinstance(victim, Client) and rig.board["freezes"][victim.number] % 2
    return None if is_excused else process_of(victim, depth)


def _both_ways(ports):
    return [f"tcp sport {ports}", f"tcp dport {ports}"]


def _drop(name, matches, host, random):
    host.drop(name, *matches)
    yield _duration(random)
    host.drop(name)


def _throttle(host, random):
    host.limit(random.choice(["1mbit", "4mbit", "16mbit"]))
    yield _duration(random)
    host.limit(USUAL_RATE)
