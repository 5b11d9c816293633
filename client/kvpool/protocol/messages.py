"""The messages between an engine and its sidecar, and their framing. No I/O.

A frame is a length, a call id and one MessagePack message. Replies carry their call's id and may overtake each other.
Call id 0 asks for no reply. A lease is named by the id of the call that asked for it. Keys, slots and generations
travel as packed arrays.
"""

import struct
from typing import Generic, TypeVar

import msgspec

PROTOCOL = 3
MAX_FRAME_BYTES = 8 << 20
DISK_KEYS = 2048  # that `FollowDisk` may name, and as many changes in its reply, so neither fills the socket's buffer

_PREFIX = struct.Struct("<IQ")
_encode = msgspec.msgpack.Encoder().encode


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class OpenWrite(msgspec.Struct, array_like=True):
    lease: int
    pool_id: int
    slots: bytes


class Identity(msgspec.Struct, frozen=True):
    """What an engine stores. `parts` names what the fingerprint was made of, so that a mismatch can be explained."""

    fingerprint: str
    block_bytes: int
    role: str = ""
    parts: dict[str, str] = {}
    origin: str = ""  # names the model alone, so it is equal on a prefill and a decode engine that are laid out apart


class Checkpoint(msgspec.Struct, array_like=True, frozen=True):
    """Marks a save as a decode state, of which the request keeps the latest `keep` in each cache group."""

    request: str
    group: int
    position: int
    keep: int


class Attach(Message):
    protocol: int
    engine: str
    identity: Identity | None  # None for a rank, which only maps the pool
    open_writes: list[OpenWrite]


class Locate(Message):
    keys: bytes


class Load(Message):
    keys: bytes
    fetch: bool
    in_parts: bool = False  # have `Progress` name the blocks that are here so far
    is_prompt: bool = False  # these are all the blocks that a request asks for, so they count for the sizing curve


class Probe(Message):
    """The engine computes these blocks. Fetching a few now and then shows if their owners have got faster."""

    keys: bytes


class PeersAreSlow(Message):
    """While they are too slow for an engine, its pool treats no copy as a spare for being at a peer too."""

    slow: bool


class Release(Message):
    lease: int
    hit: bool
    seconds: float = 0.0  # that the load took
    tokens: int = 0  # that it has spared the engine, if it knows


class Reserve(Message):
    keys: bytes
    checkpoint: Checkpoint | None
    retried: bool = False  # the engine offers again what gets no slot, and counts what it gives up


class Commit(Message):
    lease: int


class Abort(Message):
    lease: int


class FinishedSending(Message):
    """Another node has these blocks, so the policy may demote them."""

    keys: bytes


class EndClaims(Message):
    request: str


class AddStats(Message):
    misses: int
    lookups: int
    dropped: int = 0
    bypassed: dict[str, int] = {}  # requests, by the value of their `Bypass`
    skipped_fetches: int = 0  # in blocks
    asked: bytes = b""  # the keys that a request has asked for, unless a `Load` names them
    found: int = 0  # how many of the first of them it gets


class Reset(Message):
    """The engine forgets every block. Those that all attached engines have forgotten leave the pool."""


class Withdraw(Message):
    """The engine has forgotten these blocks and computed them again, so it is about to save them anew."""

    keys: bytes


class Retire(Message):
    """The engine loads and saves no more. It stays attached to end its leases, and to count its requests."""


class FollowDisk(Message):
    """Ask whether the pod's disk has these blocks, and which have come or gone since this connection last asked."""

    keys: bytes


class Flush(Message):
    pass


class GetPoolInfo(Message):
    pass


class Attached(Message):
    """Comes with a descriptor of the pool for this process alone and, unless it is for a rank, that of the index."""

    size: int


class Refused(Message):
    reason: str
    for_now: bool = False
    allocating: tuple[int, int] | None = None  # the device and inode of a pool's file that lacks its memory so far


class Found(Message):
    present: bytes
    seconds: bytes = b""  # to fetch each key, as float32. 0 or left out if it is here, or an owner is not measured.
    on_disk: bytes = b""  # which of them this pod's own disk has. It may be left out if none.


class Granted(Message):
    pool_id: int
    count: int
    slots: bytes
    generations: bytes
    new: bytes = b""


class Counted(Message):
    count: int


class Progress(Message):
    """The call is getting on, so its deadline starts again.

    `part` has the blocks that follow those of the earlier parts. It is no lease: a copy of it counts only if the call's
    grant then names the same slots and generations.
    """

    part: Granted | None = None
    arrived: int = 0  # blocks so far
    seconds_left: float = 0.0  # as in `Found`


class DiskNews(Message):
    keys: bytes  # those that were asked about, and those that may have changed
    present: bytes
    has_gap: bool  # other keys may have changed too
    has_more: bool


class PoolInfo(Message):
    policy: str = "two-class"
    sharing: bool = False  # whether the metaserver answers
    decode_share: float | None = None  # under `keeper`, the decode nodes' part of this fingerprint's capacity
    peers_are_slow: bool = False  # for any of the pod's engines
    engines: int = 1  # that use the pool
    disk_size: int = 0  # in bytes, as it was set; 0 if there is none

    @property
    def can_fetch(self) -> bool:
        return self.sharing or self.disk_size > 0


Request = (
    Attach
    | Locate
    | Load
    | Probe
    | PeersAreSlow
    | Release
    | Reserve
    | Commit
    | Abort
    | FinishedSending
    | EndClaims
    | AddStats
    | Reset
    | Withdraw
    | Retire
    | FollowDisk
    | Flush
    | GetPoolInfo
)
Reply = Attached | Refused | Found | Granted | Counted | Progress | DiskNews | PoolInfo

M = TypeVar("M")


class ProtocolError(Exception):
    """The other side sent something that is not a frame of this protocol."""


def frame(call: int, message: msgspec.Struct) -> bytes:
    body = _encode(message)
    return _PREFIX.pack(len(body), call) + body


class FrameReader(Generic[M]):
    def __init__(self, messages: object) -> None:
        self._decode = msgspec.msgpack.Decoder(messages).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, M]]:
        """Return the (call id, message) pairs that `data` completes."""
        buffer, frames = self._buffer, []
        buffer += data
        while len(buffer) >= _PREFIX.size:
            length, call = _PREFIX.unpack_from(buffer)
            if length > MAX_FRAME_BYTES:
                raise ProtocolError(f"A frame has {length} bytes and the limit is {MAX_FRAME_BYTES}.")
            end = _PREFIX.size + length
            if len(buffer) < end:
                break
            try:
                frames.append((call, self._decode(buffer[_PREFIX.size : end])))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"A frame is malformed: {error}") from error
            del buffer[:end]
        return frames
