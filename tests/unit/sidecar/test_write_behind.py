import numpy as np

from kvpool_sidecar.cache.write_behind import WriteBehind
from tests.unit.nodes import Node, numbers


class Watched(Node):
    def __init__(self):
        super().__init__(16)
        self.behind = WriteBehind(self.pool)

    def save_each(self, blocks):
        for block in blocks:
            self.save(block)

    def examine(self, reset_at=0):
        self.behind.follow(self.pool.take_changes())
        return self.behind.examine(self.behind.scan(), reset_at=reset_at)

    def due(self):
        return numbers(self.examine().keys)


def test_the_next_quarter_to_be_evicted_is_due_once_and_spares_come_first():
    node = Watched()
    node.save_each(range(12))
    assert node.due() == []

    node.save_each([12, 13])
    node.fetch(20)

    assert (node.due(), node.due()) == ([20, 0, 1], [])


def test_a_hit_brings_the_next_block_forward():
    node = Watched()
    node.save_each(range(16))
    assert node.due() == [0, 1, 2, 3]

    node.hit(0)

    assert node.behind.needs_scan
    assert node.due() == [4]


def test_a_large_save_or_a_missed_block_lengthens_the_lead():
    large, missed = Watched(), Watched()
    large.save(*range(6))
    large.save(*range(6, 12))
    missed.save_each(range(17))

    assert (large.due(), numbers(large.behind.take_missed()[0])) == ([5, 4], [])
    assert (missed.due(), numbers(missed.behind.take_missed()[0])) == (list(range(1, 9)), [0])


def test_a_copy_does_not_count_once_its_slot_was_written_again_or_reset():
    node = Watched()
    node.save_each(range(16))
    blocks = node.examine()

    node.save(30)
    node.save(0)  # into the slot of block 1

    assert node.behind.still_holds(blocks, reset_at=0).tolist() == [False, False, True, True]
    assert not np.any(node.behind.still_holds(blocks, reset_at=node.pool.slots.clock))
    assert not len(node.examine(reset_at=node.pool.slots.clock).keys)
