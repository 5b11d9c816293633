"""The disk's index and its reports, against a plain dictionary."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpool_sidecar.cache.disk_index import DiskIndex
from kvpool_sidecar.cache.disk_reports import DiskReportQueue
from tests.unit.nodes import keys, numbers

ROWS = 6
BLOCKS = st.lists(st.integers(0, 15), unique=True, min_size=1, max_size=8)
STEPS = st.lists(st.tuples(st.sampled_from(["write", "fail", "use", "withdraw", "report"]), BLOCKS), max_size=40)


def empty_index(rows=ROWS):
    index = DiskIndex(2 * rows)
    index.add_rows(0, np.zeros((rows, 2), np.uint64), np.zeros(rows, np.int64))
    return index


def write(index, blocks, *, now, succeeds=True):
    rows = index.begin_writes(keys(*blocks))
    index.end_writes(rows, np.full(len(rows), succeeds), now - np.arange(len(rows)))
    index.note_claimed(keys(*blocks))
    return len(rows)


def resident(index, among=16):
    return set(np.flatnonzero(index.find(keys(*range(among))) >= 0).tolist())


@given(STEPS)
def test_it_keeps_what_an_lru_would_and_the_directory_hears_exactly_that(steps):
    index, model, listed = empty_index(), {}, set()
    reports = DiskReportQueue(index)
    for number, (step, blocks) in enumerate([*steps, ("report", [])], start=1):
        now = 100 * number
        if step in ("write", "fail"):
            blocks = [block for block in blocks if block not in model]
            listed |= set(blocks)  # by the claim
            count = write(index, blocks, now=now, succeeds=step == "write")
            for victim in sorted(model, key=model.get)[: max(0, len(model) + count - ROWS)]:
                del model[victim]
            model |= {block: now - n for n, block in enumerate(blocks[:count]) if step == "write"}
        elif step == "use":
            index.use(keys(*blocks), now=now)
            model |= {block: now - n for n, block in enumerate(blocks) if block in model}
        elif step == "withdraw":
            index.withdraw(keys(*blocks))
            model = {block: at for block, at in model.items() if block not in blocks}
        reports.follow(index.take_changes())
        while step == "report" and reports.pending:
            report = reports.take(index)
            listed = listed - set(numbers(report.removed)) | set(numbers(report.added))
        assert (resident(index), index.blocks, index.free_count) == (set(model), len(model), ROWS - len(model))
    assert listed == set(model)


def test_a_large_disk_evicts_in_the_exact_order_of_use():
    index, order = empty_index(20_000), np.random.default_rng(0).permutation(20_000)
    index.end_writes(index.begin_writes(keys(*range(20_000))), np.ones(20_000, bool), order + 1)

    for start in range(20_000, 25_000, 100):
        write(index, range(start, start + 100), now=10 * start)

    assert resident(index, 20_000) == set(np.flatnonzero(order >= 5000).tolist())
    assert index.keeps_for(3_000_005_000) == pytest.approx(3)


def test_a_block_that_is_withdrawn_while_it_is_written_never_appears():
    index = empty_index()
    rows = index.begin_writes(keys(1, 2))

    index.withdraw(keys(1))
    index.end_writes(rows, np.ones(2, bool), np.array([5, 5]))

    assert (resident(index), index.free_count) == ({2}, ROWS - 1)


def test_a_key_that_tables_list_twice_takes_one_row():
    index = DiskIndex(8)

    index.add_rows(0, keys(1, 2, 1), np.array([5, 6, 7]))
    index.add_rows(4, keys(2, 3), np.array([8, 9]))

    assert (index.find(keys(1, 2, 3)).tolist(), index.blocks, index.free_count) == ([2, 1, 5], 3, 2)
