"""What happens around the clients: vLLM's routes that reset, pause or sleep, and the daemons' faults.

Each kind comes from a thread of its own, one after another. Every one comes once before any comes twice.
"""

import functools
import itertools
import random
import shutil
import time
import urllib.error
from contextlib import nullcontext, suppress

import psutil

from harness.support import eventually

# In answers, so that a slow machine has the same storm.
ROUTE_GAP = 45
FAULT_GAP = 160

_DEEP_SLEEP = "/sleep?level=2&mode=keep"


def inflict(pods, kinds, gap, stop, record, inflicted):
    draw = random.Random(f"{pods.plan.seed}/{gap}")
    for name in itertools.chain.from_iterable(draw.sample(list(kinds), len(kinds)) for _ in itertools.count()):
        due = len(record.answers) + draw.uniform(0.5, 1.5) * gap
        while not stop.wait(draw.uniform(0, 0.2)) and len(record.answers) < due:
            pass
        if stop.is_set():
            return
        try:
            kinds[name](pods, draw.choice(pods.all), draw)
        except Exception as error:
            record.failures.append(f"{name}: {error!r}")
        inflicted[name] += 1


def _route(route, undo, refuses, pods, pod, draw):
    """Return whether vLLM did as it was asked."""
    with pod.refusing_requests() if refuses else nullcontext():
        try:
            pod.post(route)
            time.sleep(draw.uniform(0, 0.2) if undo else 0)
        except urllib.error.HTTPError as error:
            # Without kvpool too, vLLM cannot clear its cache while NIXL holds blocks for a pull.
            if not (pods.plan.split and b"Failed to reset" in error.read()):
                raise
            return False
        finally:
            if undo:
                pod.post(undo)
    return True


def _sleep_deeply(pods, pod, draw):
    """A CPU keeps its weights, and the checksums must show that. An adapter loaded meanwhile would be a change."""

    def verdicts():
        return pod.server.log().count("the weights are the same as before the sleep")

    with pod.loading_adapters:
        before = verdicts()
        if _route(_DEEP_SLEEP, "/wake_up", False, pods, pod, draw):
            eventually(lambda: verdicts() > before, seconds=60)


ROUTES = {
    route: functools.partial(_route, route, undo, refuses)
    # Before vLLM 0.34 a sleep ignores `reset_connector`, and so always empties the pool.
    for route, undo, refuses in [
        ("/reset_prefix_cache", None, False),
        ("/reset_prefix_cache?reset_external=true", None, False),
        ("/reset_prefix_cache?reset_running_requests=true", None, False),
        ("/reset_prefix_cache?reset_running_requests=true&reset_external=true", None, False),
        ("/reset_mm_cache", None, False),
        ("/reset_encoder_cache", None, False),
        ("/pause?mode=keep&clear_cache=false", "/resume", False),
        ("/pause?mode=keep", "/resume", False),
        ("/pause?mode=wait&clear_cache=false", "/resume", True),
        ("/pause?mode=abort", "/resume", True),
        ("/sleep?level=0&mode=keep", "/wake_up", False),
        ("/sleep?level=1&mode=keep&reset_connector=false", "/wake_up", False),
        ("/sleep?level=1&mode=wait&reset_connector=false", "/wake_up", False),
        ("/sleep?level=1&mode=abort", "/wake_up", True),
    ]
} | {_DEEP_SLEEP: _sleep_deeply}


def routes_for(model):
    """A reset of vLLM's cache and the pool while requests run takes the most to get right, so it comes more often."""
    reset = "/reset_prefix_cache?reset_external=true"
    return ROUTES | {f"{reset} #{number}": ROUTES[reset] for number in range(8 if model.windowed else 1)}


def _part(pod, depth):
    """The sidecar's supervisor, its daemon, or that one's NIXL agent."""
    process = psutil.Process(pod.sidecar.pid)
    for _ in range(depth):
        process = process.children()[0]
    return process


def _freeze(process, draw):
    process.suspend()
    try:
        time.sleep(draw.uniform(0.1, draw.choice([0.5, 1, 3])))
    finally:
        process.resume()


def _strike(depth, harm, pods, pod, draw):
    pod.count_disk_hits()
    with suppress(psutil.NoSuchProcess, IndexError):  # it is being replaced already
        harm(_part(pod, depth), draw)


def _restart(daemon):
    daemon.kill()
    daemon.start()


def _restart_sidecar(pods, pod, draw):
    pod.count_disk_hits()
    _restart(pod.sidecar)


def _replace_sidecar(pods, pod, draw):
    """As in a new pod, the memory is empty, and only the volume is left."""
    pod.count_disk_hits()
    draw.choice([pod.sidecar.stop, pod.sidecar.kill])()
    shutil.rmtree(pod.sidecar.pool_dir)
    pod.sidecar.start()


def _empty_pool(pods, pod, draw):
    with suppress(OSError):  # its daemon is being replaced
        pod.sidecar.post("/v1/reset")


FAULTS = {
    "freeze daemon": functools.partial(_strike, 1, _freeze),
    "freeze agent": functools.partial(_strike, 2, _freeze),
    "kill daemon": functools.partial(_strike, 1, lambda process, _: process.kill()),
    "kill agent": functools.partial(_strike, 2, lambda process, _: process.kill()),
    "restart sidecar": _restart_sidecar,
    "replace sidecar": _replace_sidecar,
    "freeze metaserver": lambda pods, pod, draw: _freeze(psutil.Process(pods.metaserver.pid), draw),
    "restart metaserver": lambda pods, pod, draw: _restart(pods.metaserver),
    "empty pool": _empty_pool,
}
