"""Open a listening socket, or say which flag to change."""

import os
import socket

from kvpool_common.address import Address
from kvpool_common.errors import StartupError

_BACKLOG = 4096  # the kernel drops a connection that finds the queue full, and its caller waits a second to try again


def listen_on(address: Address, *, flag: str) -> socket.socket:
    try:
        family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(resolved, family=family, dualstack_ipv6=address.host == "::", backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        errno = getattr(error, "errno", None) or 0
        cause = os.strerror(errno) if errno > 0 else error
        raise StartupError(f"Cannot listen on {address}: {cause}. Choose another address with {flag}.") from error
