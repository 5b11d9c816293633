"""kvpool's client. `connect` is the whole public API."""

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
