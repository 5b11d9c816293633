"""kvpool: copies through the public client, and lookups as the connector's scheduler side makes them."""

import uuid
from itertools import compress

import kvpool
from bench.stores.base import Prefix, Store
from kvpool.protocol import deadlines
from kvpool.protocol.keys import KeyMaker
from kvpool.protocol.messages import Identity
from kvpool.session.session import OnMapping, Session

FINGERPRINT = "bench"

OFFLOAD_KEY_BYTES = 36  # vLLM's: a SHA-256 block hash and the cache group

Call = tuple[list[bytes], memoryview]


def session_on(socket: str, block_bytes: int, *, on_mapping: OnMapping = None) -> Session:
    engine, identity = uuid.uuid4().hex, Identity(FINGERPRINT, block_bytes)
    return Session(socket, engine=engine, identity=identity, deadline=deadlines.REMOTE_CALL, on_mapping=on_mapping)


class Kvpool(Store):
    def __init__(self, blocks: int, block_bytes: int, *, socket: str) -> None:
        super().__init__(blocks, block_bytes)
        self._pool = kvpool.connect(socket, fingerprint=FINGERPRINT, block_bytes=block_bytes)
        self._maker = KeyMaker(FINGERPRINT, block_bytes)
        self._session = session_on(socket, block_bytes)

    def prepare(self, prefix: Prefix) -> Call:
        return prefix.hashes(OFFLOAD_KEY_BYTES), self.memory[prefix.place].data

    def save(self, call: Call) -> int:
        return self._pool.save(*call)

    def load(self, call: Call) -> int:
        return self._pool.load(*call)

    def lookup(self, call: Call) -> int:
        hashes = call[0]
        keys = self._maker.derive_each(hashes)
        found = self._session.lookup(keys)
        if self._session.pool_info.sharing and not found.all():
            found = self._session.locate(keys).result().found
        return len(set(compress(hashes, found.tolist())))

    def settle(self) -> None:
        self._session.sync_directory()
