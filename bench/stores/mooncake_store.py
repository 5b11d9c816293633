"""Mooncake Store by its fastest path: an embedded client, and zero-copy batches on a registered buffer."""

from mooncake.store import MooncakeDistributedStore

from bench.stores.base import Prefix, Store

Call = tuple[list[str], list[int], list[int]]

_STAGING_BYTES = 16 << 20  # the zero-copy calls do not use it


class Mooncake(Store):
    def __init__(self, blocks: int, block_bytes: int, *, master: str, pool_bytes: int) -> None:
        super().__init__(blocks, block_bytes)
        self._store = MooncakeDistributedStore()
        if error := self._store.setup("127.0.0.1", "P2PHANDSHAKE", pool_bytes, _STAGING_BYTES, "tcp", "", master):
            raise RuntimeError(f"Mooncake's setup answered {error}.")
        if error := self._store.register_buffer(self.memory.ctypes.data, self.memory.nbytes):
            raise RuntimeError(f"Mooncake's register_buffer answered {error}.")

    def prepare(self, prefix: Prefix) -> Call:
        size, start = self.memory.shape[1], self.memory[prefix.place].ctypes.data
        addresses = list(range(start, start + prefix.length * size, size))
        return [each.hex() for each in prefix.hashes()], addresses, [size] * prefix.length

    def save(self, call: Call) -> int:
        return int(self._store.batch_put_from(*call).count(0))

    def load(self, call: Call) -> int:
        return int(self._store.batch_get_into(*call).count(self.memory.shape[1]))

    def lookup(self, call: Call) -> int:
        return int(self._store.batch_is_exist(call[0]).count(1))
