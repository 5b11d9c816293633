"""The messages between the daemon and its NIXL agent, in the framing of the engines' socket."""

from kvpool.protocol.messages import Message


class Read(Message):
    """`spans` has three uint64 for each piece: its offset in this pool, its address at the peer, and its length."""

    agent: str
    metadata: bytes
    spans: bytes


class Started(Message):
    metadata: bytes
    pool_address: int
    transport: str


class Ended(Message):
    """Nothing more will be written for this call. An empty `error` is success."""

    error: str


class NoGate(Message):
    """The gate cannot be set up, so the agent does not start NIXL."""

    error: str


class Beat(Message):
    pass


FromAgent = Started | Ended | NoGate | Beat
