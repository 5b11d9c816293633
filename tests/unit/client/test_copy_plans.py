"""Slot layouts and the plans made from them, executed in host memory."""

import numpy as np
import pytest

from kvpool.engine.copies import host_copy, slot_layout
from kvpool.engine.copies.plan import PIECE_BYTES, GroupAddresses, Page, Planner
from kvpool.engine.copies.slot_layout import PortablePage

LAYERS, BLOCKS, HEADS, HEAD_BYTES = 3, 5, 2, 8


def job(cache, blocks, pool, slots):
    """`cache` is indexed by layer and block, and `pool` by slot."""
    on_device = np.array([[layer[block].ctypes.data for block in blocks] for layer in cache])
    return [GroupAddresses(0, on_device, np.array([pool[slot].ctypes.data for slot in slots]))]


def portable_rank(rank, ranks):
    """Return the heads that a rank holds, and its planner."""
    count, holders = max(1, HEADS // ranks), max(1, ranks // HEADS)
    first = rank // holders * count
    page = PortablePage(HEADS * HEAD_BYTES, first * HEAD_BYTES, count * HEAD_BYTES, holders, rank % holders)
    return slice(first, first + count), Planner([slot_layout.portable_part([page] * LAYERS, "").pages])


@pytest.mark.parametrize("savers", [1, 2, 4])
@pytest.mark.parametrize("loaders", [1, 2, 4])
def test_portable_pages_are_saved_once_and_reach_ranks_of_any_number(savers, loaders):
    whole = np.random.default_rng(0).integers(1, 256, (LAYERS, BLOCKS, HEADS, HEAD_BYTES), np.uint8)
    pool, saved_bytes = np.zeros((4, LAYERS * HEADS * HEAD_BYTES), np.uint8), 0
    for rank in range(savers):
        heads, planner = portable_rank(rank, savers)
        cache = whole[:, :, heads].copy()
        plan = planner.save(job(cache, [4, 1], pool, [0, 3]))
        host_copy.execute(plan)
        saved_bytes += plan.sizes.sum()
    assert saved_bytes == 2 * pool.shape[1]

    for rank in range(loaders):
        heads, planner = portable_rank(rank, loaders)
        cache = np.zeros_like(whole[:, :, heads])
        host_copy.execute(planner.load(job(cache, [0, 2], pool, [0, 3])))
        assert np.array_equal(cache[:, [0, 2]], whole[:, [4, 1], heads])
        assert not cache[:, [1, 3, 4]].any()


def test_ranks_with_the_same_pages_take_turns_by_layer():
    parts = [slot_layout.replicated_part([8, 16, 8], "", rank=rank, ranks=2) for rank in range(2)]

    assert parts[0].pages == [Page(0, 8, True), Page(8, 16, False), Page(24, 8, True)]
    assert [page.saved_here for page in parts[1].pages] == [False, True, False]
    assert (parts[0].min_slot_bytes, parts[0].by_rank, parts[0].portable) == (32, False, False)


def test_pages_that_differ_by_rank_need_room_for_every_rank():
    part = slot_layout.part_by_rank([8, 16], "", ranks=4)

    assert part.pages == [Page(0, 8), Page(8, 16)]
    assert (part.min_slot_bytes, part.by_rank, part.portable) == (96, True, False)


def test_a_plan_goes_group_by_group_and_block_by_block():
    planner = Planner([[Page(0, 8), Page(8, 4)], [Page(0, 2)]])
    attention = GroupAddresses(0, np.array([[100, 110], [200, 210]]), np.array([1000, 2000]))

    plan = planner.save([attention, GroupAddresses(1, np.array([[300]]), np.array([3000]))])

    assert np.transpose(plan).tolist() == [
        [100, 1000, 8],
        [200, 1008, 4],
        [110, 2000, 8],
        [210, 2008, 4],
        [300, 3000, 2],
    ]


def test_no_copy_crosses_the_end_of_a_pinned_piece():
    start = PIECE_BYTES - 10

    plan = Planner([[Page(0, PIECE_BYTES + 30)]]).load([GroupAddresses(0, np.array([[500]]), np.array([start]))])

    assert np.transpose(plan).tolist() == [
        [start, 500, 10],
        [PIECE_BYTES, 510, PIECE_BYTES],
        [2 * PIECE_BYTES, 510 + PIECE_BYTES, 20],
    ]


def test_a_job_with_no_pages_on_this_rank_copies_nothing():
    planner = Planner([[Page(0, 8, saved_here=False)]])

    plan = planner.save([GroupAddresses(0, np.array([[100]]), np.array([1000]))])

    assert np.transpose(plan).tolist() == []
    assert list(host_copy.even_runs(plan)) == []
