"""kvpool's client: all that runs inside an engine. `connect` is the whole public API.

An engine maps its pod's pool and copies blocks itself, so no block crosses a socket and the sidecar needs no GPU.
`protocol` is what it shares with the daemons, and `session` its connection to the sidecar. Two users stand on those:
`client`, for any Python program, and the vLLM plugin, which is `engine` and `vllm`.

This package is copied into vLLM's image, so it needs only what that image has.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvpool.client import Client

__all__ = ["connect"]


def connect(socket_path: str | os.PathLike[str], *, fingerprint: str, block_bytes: int) -> Client:
    """Attach to the sidecar at `socket_path`. Only clients with equal fingerprints share blocks.

    Wrong arguments raise, and so does a block size that the sidecar refuses. An absent or sick sidecar does not:
    the client goes on trying in the background, and its calls answer 0 meanwhile.
    """
    # Imported late: vLLM imports this package to find the plugin, also in images that lack what the client needs.
    from kvpool.client import Client

    return Client(socket_path, fingerprint=fingerprint, block_bytes=block_bytes)
