import numpy as np
import pytest

from kvpool.copy import copy_rows

ROWS = {"none": [], "in order": [2, 3, 4, 5], "shuffled within a stretch": [2, 4, 3, 5], "scattered": [7, 0, 1, 5]}
PAIRS = [(one, other) for one in ROWS for other in ROWS if len(ROWS[one]) == len(ROWS[other])]


def noise(width, *, into_page, seed):
    raw = np.random.default_rng(seed).integers(0, 256, 8 * width + 8192, np.uint8)
    return raw[-raw.ctypes.data % 4096 + into_page :][: 8 * width].reshape(8, width)


@pytest.mark.parametrize(
    ("width", "into_page"), [(7, 0), (4096, 0), (4096, 1), (8192, 16), (1 << 20, 16), (1 << 20, 0)]
)
@pytest.mark.parametrize(("to", "start"), PAIRS)
def test_the_named_rows_are_copied_and_no_others(width, into_page, to, start):
    target, source = noise(width, into_page=into_page, seed=1), noise(width, into_page=0, seed=2)
    expected = target.copy()
    for target_row, source_row in zip(ROWS[to], ROWS[start], strict=True):
        expected[target_row] = source[source_row]

    copy_rows(target, np.array(ROWS[to], np.intp), source, np.array(ROWS[start], np.intp))

    assert np.array_equal(target, expected)
