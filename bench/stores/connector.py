"""kvpool as vLLM gets it on a CPU: the scheduler's calls, and a rank's planned copies on a thread of their own.

The engine's memory is laid out by layer, as vLLM's is, so a block is copied page by page.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from bench.results import require
from bench.stores.base import Prefix, Store
from bench.stores.ours import FINGERPRINT, OFFLOAD_KEY_BYTES, session_on
from kvpool.engine.copies import host_copy
from kvpool.engine.copies.plan import Addresses, GroupAddresses, Page, Plan, Planner
from kvpool.protocol.keys import KeyMaker
from kvpool.session.mapping import Grant, Mapping

_PAGE_BYTES = {2 << 20: 64 << 10, 64 << 10: 8 << 10}  # by the size of a block: 32 layers, and 8


class Call(NamedTuple):
    hashes: list[bytes]
    pages: Addresses  # by layer and block


class Connector(Store):
    def __init__(self, blocks: int, block_bytes: int, *, socket: str) -> None:
        super().__init__(blocks, block_bytes)
        self._block_bytes, self._page_bytes = block_bytes, _PAGE_BYTES[block_bytes]
        self._maker, self._copying = KeyMaker(FINGERPRINT, block_bytes), ThreadPoolExecutor(1)
        self._planner = Planner([[Page(at, self._page_bytes) for at in range(0, block_bytes, self._page_bytes)]])
        self._session = session_on(socket, block_bytes, on_mapping=Mapping.prefault)

    def prepare(self, prefix: Prefix) -> Call:
        memory = self.memory[prefix.place]
        pages = memory.ctypes.data + np.arange(0, memory.nbytes, self._page_bytes)
        return Call(prefix.hashes(OFFLOAD_KEY_BYTES), pages.reshape(-1, prefix.length))

    def save(self, call: Call) -> int:
        if (grant := self._session.reserve(self._maker.derive_each(call.hashes))) is None:
            return 0
        self._copying.submit(self._copy, self._planner.save, call.pages[:, grant.new], grant).result()
        return self._session.commit(grant)

    def load(self, call: Call) -> int:
        session, keys, fetched = self._session, self._maker.derive_each(call.hashes), None
        if not session.lookup(keys).all() and session.locate(keys).result().found.all():
            fetched = session.fetch(keys).result()
        grant = session.lease_for_read(keys)
        if fetched:
            session.release(fetched, hit=False)
        if grant is None:
            return 0
        self._copying.submit(self._copy, self._planner.load, call.pages[:, : grant.count], grant).result()
        session.release(grant, hit=True)
        return grant.count

    def settle(self) -> None:
        self._session.sync_directory()

    def _copy(self, plan: Callable[[list[GroupAddresses]], Plan], pages: Addresses, grant: Grant) -> None:
        mapping = self._session.attachment.mapping
        slots = mapping.addresses(grant, grant.slots, self._block_bytes) if mapping else None
        assert mapping is not None
        assert slots is not None
        host_copy.execute(plan([GroupAddresses(0, pages, slots)]))
        require(mapping.addresses(grant, grant.slots, self._block_bytes) is not None, "A lease ran out.")
