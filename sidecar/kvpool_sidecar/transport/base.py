"""What the sidecar needs of whatever moves bytes from a peer's pool into its own."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvpool_common.address import Address

# Three rows, with a column for each stretch of bytes: its offset in this pool, its address at the peer, and its length.
Spans = NDArray[np.uint64]


class ReadFailed(Exception):
    pass


class RemoteAgent(NamedTuple):
    """A peer's agent, as its lease describes it."""

    name: str
    metadata: bytes
    ports: Sequence[str]


class LocalAgent(Protocol):
    """One start of this sidecar's agent. Its connections, and the leases that were granted for it, end with it."""

    @property
    def name(self) -> str: ...

    @property
    def token(self) -> str:
        """The pool's token when it started."""

    @property
    def metadata(self) -> bytes: ...

    @property
    def pool_address(self) -> int:
        """Where its process maps the pool's file."""

    @property
    def network(self) -> str:
        """Either "tcp" or "rdma"."""

    def ports(self) -> list[Address]: ...

    def expect_reader(self, name: str, ports: Sequence[str]) -> None:
        """That agent is about to read from this one. Raises ValueError if a port is malformed."""


class Transport(Protocol):
    @property
    def agent(self) -> LocalAgent | None:
        """None while nothing can be read or served."""

    def connect(self, remote: RemoteAgent) -> None:
        """Call this before each read. Raises OSError or ValueError if that agent cannot be reached."""

    def read(self, remote: RemoteAgent, spans: Spans) -> Future[None]:
        """The future ends, perhaps with `ReadFailed`, only when nothing more can be written to the spans."""

    def forget(self, remote: RemoteAgent) -> None:
        """A read from there has failed, so check the way to it again next time."""
