"""Keep only the latest decode states of each request. No I/O and no clock.

A request claims each decode state that it saves, and gives up its oldest claim when it has too many. A state is
withdrawn when its last claim is given up. A block with no claim is never withdrawn: that covers prompt and periodic
states, fetched copies, and all that was found in the pool after a restart. A finished request's claims stand.

A state may leave memory for the disk while it is claimed. So the claims that could still all be given up are also
counted by key, and the disk's copy is recalled with the last.
"""

import bisect
from typing import NamedTuple

import numpy as np

from kvpool.protocol.key_table import reserve_zeros, whole
from kvpool.protocol.keys import unpack_keys
from kvpool.protocol.layout import SlotIds
from kvpool.protocol.messages import Checkpoint
from kvpool_sidecar.cache.block_pool import BlockPool, Reservation
from kvpool_sidecar.cache.slots import RETAINED


class _Claim(NamedTuple):
    position: int
    slot: int
    generation: int
    key: bytes


# By request, then by cache group, oldest first. Each engine has its own.
Claims = dict[str, dict[int, list[_Claim]]]


class Checkpoints:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        # A slot's claims count only while it has the generation that they were made on.
        self._claims = reserve_zeros(pool.slots.capacity, np.int32)
        self._claimed_generations = reserve_zeros(pool.slots.capacity, np.uint64)
        self._open: dict[bytes, int] = {}

    def note_plain_save(self, write: Reservation) -> None:
        """A state that is also saved as a prompt's stays."""
        if self._pool.counts.checkpoints_admitted:
            self._claims[write.chain] = 0
        if self._open:
            for key in self._open.keys() & whole(write.keys).tolist():
                del self._open[key]

    def note_checkpoint(self, write: Reservation, checkpoint: Checkpoint, claims: Claims) -> None:
        """Call this once the write of one state is committed."""
        held = claims.setdefault(checkpoint.request, {}).setdefault(checkpoint.group, [])
        slot = int(write.chain[0])
        claim = _Claim(checkpoint.position, slot, int(self._pool.slots.generations[slot]), write.keys.tobytes())
        if len(write.new):
            self._pool.counts.checkpoints_admitted += 1
            self._claims[slot], self._claimed_generations[slot] = 1, claim.generation
            self._open.setdefault(claim.key, 0)
        elif claim in held:
            return
        elif self._stands(claim):
            self._claims[slot] += 1
        if claim.key in self._open:
            self._open[claim.key] += 1
        bisect.insort(held, claim)
        while len(held) > checkpoint.keep:
            self._give_up(held.pop(0))

    def let_stand(self, by_group: dict[int, list[_Claim]]) -> None:
        """Their request has ended."""
        for held in by_group.values():
            for claim in held:
                self._open.pop(claim.key, None)

    def note_hits(self, slots: SlotIds) -> None:
        """An engine has loaded these slots, or a peer has fetched them. Only here is it known which are checkpoints."""
        if self._pool.counts.checkpoints_admitted:
            admitted = self._claimed_generations.take(slots) == self._pool.slots.generations.take(slots)
            self._pool.counts.checkpoint_hits += int(np.count_nonzero(admitted))

    def _give_up(self, claim: _Claim) -> None:
        if claim.key in self._open:
            self._open[claim.key] -= 1
            if not self._open[claim.key]:
                del self._open[claim.key]
                self._pool.recall(unpack_keys(claim.key))
        if self._stands(claim):
            self._claims[claim.slot] -= 1
            if not self._claims[claim.slot]:
                self._pool.withdraw(np.array([claim.slot]))
                self._pool.counts.checkpoints_withdrawn += 1

    def _stands(self, claim: _Claim) -> bool:
        slots = self._pool.slots
        same_block = slots.generations[claim.slot] == self._claimed_generations[claim.slot] == claim.generation
        return bool(same_block and slots.states[claim.slot] >= RETAINED and self._claims[claim.slot] > 0)
