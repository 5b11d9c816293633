"""The messages between the daemon and its NIXL agent, in the framing of the engines' socket."""

from kvpool.protocol.messages import Message


class Read(Message):
    """`spans` has the bytes of a `base.Spans`."""

    agent: str
    metadata: bytes
    spans: bytes


class Started(Message):
    metadata: bytes
    pool_address: int
    network: str


class Ended(Message):
    """Nothing more will be written for this call. Under call id 0, NIXL has failed to start."""

    error: str | None


class NoGate(Message):
    """The gate cannot be set up, so the agent does not start NIXL."""

    error: str


class Heartbeat(Message):
    pass


FromAgent = Started | Ended | NoGate | Heartbeat
