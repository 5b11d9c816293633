"""Speeds are learned from jobs that overlap, and err on the low side."""

import math

import pytest

from kvpool.engine.scheduler.prefill_speed import PrefillSpeed
from kvpool.protocol.speed import Speed


def after(*jobs):
    """Each job has an amount and its seconds. They run one by one, with a pause between them."""
    speed = Speed(full_amount=100, full_seconds=10)
    for number, (amount, seconds) in enumerate(jobs):
        speed.end(speed.begin(1000 * number), amount, 1000 * number + seconds)
    return speed.per_second, speed.is_measured


@pytest.mark.parametrize(
    ("jobs", "known"),
    [
        ([], (0, False)),
        ([(100, 1)] * 2, (100, False)),
        ([(100, 1)] * 3, (100, True)),
        ([(10, 10)] * 3, (1, True)),
        ([(1, 1), (5, 1), (2, 1)], (5, False)),
        ([(100, 1)] * 3 + [(1, 1)] * 5, (100, True)),
        ([(100, 1)] * 3 + [(100, 50)] * 2, (100, True)),
        ([(100, 1)] * 3 + [(100, 50)] * 3, (2, True)),
        ([(100, 50)] * 3 + [(10, 1)], (10, True)),
        ([(100, 50)] * 3 + [(50, 1)], (50, False)),
        ([(100, 1)] * 3 + [(0, 50)] * 3, (100, True)),
    ],
    ids=[
        "nothing",
        "too few",
        "large jobs",
        "long jobs",
        "small jobs give a lower bound",
        "small jobs lower nothing",
        "a hiccup",
        "it has slowed down",
        "one small job shows that it is faster",
        "or that it is far faster",
        "jobs that brought nothing",
    ],
)
def test_the_best_of_the_last_full_samples_counts(jobs, known):
    assert after(*jobs) == known


@pytest.mark.parametrize("ends", [(1, 2), (2, 2), (1.999, 2)], ids=["in turn", "together", "noticed late"])
@pytest.mark.parametrize("second_begins", [0, 0.9])
def test_jobs_that_overlap_give_their_joint_speed(second_begins, ends):
    speed = Speed(full_amount=100)

    for mark, end in zip([speed.begin(0), speed.begin(second_begins)], ends, strict=True):
        speed.end(mark, 100, end)

    assert speed.per_second == 100


def test_computing_takes_for_ever_until_a_step_has_prefilled():
    prefill = PrefillSpeed()
    prefill.begin_step("decode", [], 0)
    prefill.end_step("decode", 1)

    assert prefill.seconds_for(range(1000)) == math.inf


def test_a_step_tells_how_long_its_tokens_take_and_later_ones_take_longer():
    prefill = PrefillSpeed()
    prefill.begin_step("prefill", [range(1000), range(1000)], 5)
    prefill.end_step("another engine's", 6)
    prefill.end_step("prefill", 7)

    assert prefill.seconds_for(range(1000)) == pytest.approx(1)
    assert prefill.seconds_for(range(100_000, 101_000)) > 5
