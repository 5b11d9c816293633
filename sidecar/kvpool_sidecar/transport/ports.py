"""How many instances of NIXL an agent may start for reading. Each has a thread, a port, and a connection to each peer.

UCX tries the ports of its range for ever, so an agent that wants more than are free never starts.
"""

import os
import re
import socket

_MOST_CONNECTIONS = 3
_MOST_TRIED = 64


def connections() -> int:
    return min(_MOST_CONNECTIONS, len(os.sched_getaffinity(0)))


def reading_instances(port_range: str) -> int:
    """One port is for serving. Half of the others stay free, since other sidecars may have the same range."""
    bounds = [int(each) for each in re.findall(r"\d+", port_range)]
    if not any(bounds):  # the kernel chooses
        return connections()
    free = sum(map(_is_free, range(bounds[0], bounds[-1] + 1)[:_MOST_TRIED]))
    return min(connections(), max(0, free - 1) // 2)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the gate does
        try:
            probe.bind(("", port))
        except (OSError, OverflowError):
            return False
    return True
