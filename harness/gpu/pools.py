"""A pool and its grants, made without a sidecar, and jobs for it. Needs torch and numpy alone."""

import os

import numpy as np

from kvpool.engine.copies.plan import GroupAddresses
from kvpool.protocol.layout import Header, size_for
from kvpool.session.mapping import Grant, Mapping


class Pool:
    """`rows` are the slots. Their memory is taken when it is first touched."""

    def __init__(self, slots, slot_bytes):
        self._header = Header(7, size_for(slots, slot_bytes), slot_bytes, slots, bytes(16))
        with open(os.memfd_create("pool"), "wb") as file:
            file.truncate(self._header.size)
            self.mapping = Mapping(file.fileno(), self._header.size)
        self._header.write(self.mapping.memory)
        self.rows = self._header.blocks(self.mapping.memory)
        self.generations = self._header.table(self.mapping.memory).generations

    def fill_with_noise(self):
        self.rows[:] = np.frombuffer(np.random.default_rng(0).bytes(self.rows.size), np.uint8).reshape(self.rows.shape)
        return self

    def grant(self, slots):
        return Grant(1, self._header.pool_id, len(slots), slots, self.generations[slots], np.arange(len(slots)))

    def move(self, layers, blocks, slots, group=0):
        on_device = np.array([layer.data_ptr() + blocks * layer.stride(0) for layer in layers])
        return GroupAddresses(group, on_device, self.rows.ctypes.data + slots * self.rows.shape[1])
