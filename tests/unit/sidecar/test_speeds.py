"""What the sidecar makes of its owners' speeds."""

from types import SimpleNamespace

import numpy as np
import pytest

from kvpool_sidecar.fetch.speeds import PROBE_SECONDS, OwnerSpeeds

MB = 1_000_000
BY_NUMBER = SimpleNamespace(identity=lambda number: number)


def measured(*rates):
    speeds = OwnerSpeeds()
    for owner, rate in enumerate(rates):
        for second in range(3):
            speeds.end(speeds.begin(owner, second), rate, second + 1)
    return speeds


def test_a_block_takes_as_long_as_its_owners_together_and_no_time_if_one_is_not_measured():
    owners = np.array([[0b001], [0b001], [0b010], [0b011], [0b101], [0]], np.uint64)

    seconds = measured(10 * MB, 30 * MB).seconds(BY_NUMBER, owners, 12 * MB)

    assert seconds.tolist() == pytest.approx([1.2, 1.2, 0.4, 0.3, 0, 0])


def test_a_piece_is_small_at_first_and_after_a_failure_and_then_takes_a_quarter_of_a_second():
    speeds = measured(40 * MB, 40 * MB)
    speeds.forget(1)

    assert [speeds.piece_bytes(owner, beside=[], left=900 * MB) for owner in range(3)] == [10 * MB, 1 << 20, 1 << 20]


def test_a_far_slower_owner_gets_only_what_it_delivers_before_the_other_has_all():
    speeds = measured(40 * MB, 1000 * MB)

    assert speeds.piece_bytes(0, beside=[0, 1], left=100 * MB) == 2 * MB


def test_an_owner_is_probed_only_if_it_was_not_asked_lately():
    speeds = measured(MB)

    assert [speeds.is_due_for_probe(0, 2 + PROBE_SECONDS + lag) for lag in (-0.1, 0)] == [False, True]
