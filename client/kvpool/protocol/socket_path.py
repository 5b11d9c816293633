"""What a Unix socket's path may be. The engine and the sidecar's command check it alike."""

import os

_MAX_SOCKET_PATH = 107


def check_socket_path(path: str) -> None:
    if not 0 < len(os.fsencode(path)) <= _MAX_SOCKET_PATH or "\0" in path:
        raise ValueError(f"A socket's path has 1 to {_MAX_SOCKET_PATH} bytes, unlike {path!r}. Choose another.")
