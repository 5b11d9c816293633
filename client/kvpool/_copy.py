"""Copy blocks between rows of two arrays in host memory, in as few and as large pieces as their order allows."""

import numpy as np

from kvpool._keys import Indices
from kvpool._layout import Bytes


def runs(first: Indices, second: Indices) -> tuple[Indices, Indices, Indices]:
    """Split pairs of rows into runs in which both count up by one. Return both starts and the length of each run."""
    edges = np.ones(len(first) + 1, bool)
    edges[1:-1] = (first[1:] - first[:-1] != 1) | (second[1:] - second[:-1] != 1)
    bounds = edges.nonzero()[0]
    starts = bounds[:-1]
    return first[starts], second[starts], bounds[1:] - starts


def copy_rows(target: Bytes, target_rows: Indices, source: Bytes, source_rows: Indices) -> None:
    for to, start, length in zip(*(column.tolist() for column in runs(target_rows, source_rows)), strict=True):
        target[to : to + length] = source[start : start + length]
