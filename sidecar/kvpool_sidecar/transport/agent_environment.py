"""The NIXL agent's environment variables: UCX's settings, and nothing that could be a secret."""

import os
import socket

import psutil

_PASSED_ON = ("UCX_", "NIXL_", "RDMAV_", "PYTHON", "LD_", "PATH", "TMPDIR")

_UCX_DEFAULTS = {
    "UCX_TLS": "tcp",
    "UCX_TCP_BRIDGE_ENABLE": "y",  # on a host's own network, the advertised address may be a bridge's
    # Faster. A source whose segments are larger than its reader's can crash that reader, so all sidecars must agree.
    "UCX_TCP_TX_SEG_SIZE": "256K",
    "UCX_TCP_RX_SEG_SIZE": "256K",
    "UCX_MEM_EVENTS": "n",  # starts faster
    # A silent host then fails within seconds, and blocks nothing meanwhile.
    "UCX_TCP_CONN_NB": "y",
    "UCX_TCP_USER_TIMEOUT": "3s",
    "UCX_TCP_KEEPIDLE": "1s",
    "UCX_TCP_KEEPINTVL": "1s",
    "UCX_TCP_KEEPCNT": "3",
    "UCX_KEEPALIVE_INTERVAL": "1s",
    # Failures reach the daemon, which logs each once.
    "UCX_LOG_LEVEL": "fatal",
    "UCX_HANDLE_ERRORS": "none",
    "NIXL_LOG_LEVEL": "FATAL",
    "OPENBLAS_NUM_THREADS": "1",
}


def agent_environment(advertised_host: str) -> dict[str, str]:
    theirs = {variable: value for variable, value in os.environ.items() if variable.startswith(_PASSED_ON)}
    return _UCX_DEFAULTS | _device_of(advertised_host) | theirs


def _device_of(host: str) -> dict[str, str]:
    """Have UCX listen where peers can reach it: on the advertised interface, and in that address's family."""
    try:
        family, _, _, _, (ip, *_) = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except OSError:
        return {}
    settings = {"UCX_TCP_AF_PRIO": "inet6"} if family == socket.AF_INET6 else {}
    if str(ip).startswith("127."):
        return {"UCX_NET_DEVICES": "lo"}
    for device, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            return settings | {"UCX_NET_DEVICES": device}
    return settings
