"""What the sidecar makes of its owners' speeds."""

from types import SimpleNamespace

import numpy as np
import pytest

from kvpool_sidecar.fetch.speeds import PROBE_SECONDS, OwnerSpeeds

MB = 1_000_000
BY_NUMBER = SimpleNamespace(identity=lambda number: number, peer_disks=np.zeros(1, np.uint64))


def measured(*rates, at_once=True):
    speeds, owners = OwnerSpeeds(), range(len(rates))
    for second, turn in enumerate([owners] * 3 if at_once else [[owner] for owner in owners] * 3):
        for owner, timing in [(owner, speeds.begin(owner, second)) for owner in turn]:
            speeds.end(timing, rates[owner], second + 1)
    return speeds


@pytest.mark.parametrize(("at_once", "together"), [(True, 0.3), (False, 0.4)])
def test_owners_add_up_as_far_as_that_was_seen_and_take_no_time_if_one_is_not_measured(at_once, together):
    owners = np.array([[0b001], [0b001], [0b010], [0b011], [0b101], [0]], np.uint64)

    seconds = measured(10 * MB, 30 * MB, at_once=at_once).seconds(BY_NUMBER, owners, 12 * MB)

    assert seconds.tolist() == pytest.approx([1.2, 1.2, 0.4, together, 0, 0])


def test_a_piece_is_small_at_first_and_after_a_failure_and_then_takes_a_quarter_of_a_second():
    speeds = measured(40 * MB, 40 * MB)
    speeds.forget(1)

    assert [speeds.piece_bytes(owner, share=30 * MB, beside=[], left=900 * MB) for owner in range(3)] == [
        10 * MB,
        1 << 20,
        1 << 20,
    ]


def test_a_far_slower_owner_gets_only_what_it_delivers_before_the_other_has_all():
    speeds = measured(40 * MB, 1000 * MB)

    assert speeds.piece_bytes(0, share=30 * MB, beside=[0, 1], left=100 * MB) == 2 * MB


def test_an_owner_is_probed_only_if_it_was_not_asked_lately():
    speeds = measured(MB)

    assert [speeds.is_due_for_probe(0, 2 + PROBE_SECONDS + lag) for lag in (-0.1, 0)] == [False, True]


def test_a_piece_is_worth_its_calls():
    assert measured(1000 * MB).piece_bytes(0, share=MB, beside=[], left=90 * MB) == 20 * MB
