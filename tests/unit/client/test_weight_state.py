"""Ranks that share a model's experts copy blocks only while the weights of all are those that were named."""

from collections import Counter

import pytest

from kvpool.engine.weights.state import WeightState


class Store:
    def __init__(self):
        self.counts, self.is_gone = Counter(), False

    def add(self, key, amount):
        if self.is_gone:
            raise RuntimeError("Connection reset by peer")
        self.counts[key] += amount
        return self.counts[key]


def test_one_ranks_change_stands_for_all_that_share_its_experts():
    store = Store()
    changing, sibling, alone = WeightState(store), WeightState(store), WeightState()

    changing.note_change()

    assert (sibling.forbids_copies(), sibling.changed) == (True, True)
    assert not alone.forbids_copies()


def test_no_rank_copies_until_every_doubt_has_ended():
    store = Store()
    first, second = WeightState(store), WeightState(store)
    first.begin_doubt()
    second.begin_doubt()

    first.end_doubt()
    assert (first.forbids_copies(), first.changed) == (True, False)

    second.end_doubt()
    assert (first.forbids_copies(), second.forbids_copies()) == (False, False)


def test_a_store_that_is_gone_fails_copies_and_no_call_of_the_engine():
    store = Store()
    changing, sibling = WeightState(store), WeightState(store)
    store.is_gone = True

    changing.note_change()

    assert changing.forbids_copies()
    with pytest.raises(RuntimeError):
        sibling.forbids_copies()
