import numpy as np
import pytest

from kvpool.protocol.key_table import KeyTable


def random_keys(rng, count):
    return rng.integers(0, 2**64, (count, 2), np.uint64)


@pytest.mark.parametrize("expected", [0, 60_000])
def test_it_finds_exactly_the_listed_rows_through_growth_and_churn(expected):
    rng = np.random.default_rng(0)
    column = random_keys(rng, 60_000)
    table, listed = KeyTable(column, expected=expected), np.zeros(len(column), bool)

    for _ in range(40):
        adding = rng.permutation(np.flatnonzero(~listed))[:3000]
        column[adding], listed[adding] = random_keys(rng, len(adding)), True
        removing = rng.permutation(np.setdiff1d(np.flatnonzero(listed), adding))[:1000]
        listed[removing] = False
        table.remove(removing)
        table.add(adding)

        assert np.array_equal(table.find(column), np.where(listed, np.arange(len(column)), -1))
        assert len(table) == listed.sum()


def test_keys_that_crowd_the_same_buckets_are_all_kept():
    column = np.full((40, 2), 5, np.uint64)
    column[:, 1] += np.arange(40, dtype=np.uint64) << 40
    table = KeyTable(column)

    table.add(np.arange(40))
    assert table.find(column).tolist() == list(range(40))

    table.remove(np.arange(0, 40, 2))
    assert table.find(column).tolist() == [row if row % 2 else -1 for row in range(40)]


@pytest.mark.parametrize("word", [0, 1])
def test_all_128_bits_are_compared(word):
    column = random_keys(np.random.default_rng(1), 1)
    table, near = KeyTable(column), column.copy()
    table.add(np.arange(1))

    near[0, word] ^= np.uint64(1 << 40)  # in neither the tag nor the bucket number

    assert table.find(near).tolist() == [-1]
