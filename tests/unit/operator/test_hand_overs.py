"""What the Event of a hand-over says. test_reconciler.py has when it is posted."""

import pytest

from kvpool_common.api.hand_over import HandOver, Loss
from kvpool_operator.status.hand_overs import events_to_post
from tests.unit.operator.builders import pool


def event(of=None, **fields):
    record = HandOver(id="1", name="chat-0", finished=True, block_bytes=1 << 20, seconds=2, **fields)
    [only] = events_to_post(of or pool(), [record]).values()
    return only


def test_a_whole_hand_over_is_normal_and_names_its_pod():
    message = "Pod chat-0: Handed over 8 blocks (8.0 MiB) in 2.0 s, and lost none."

    assert event(handed_over=8) == ("Normal", "HandOverFinished", message)


def test_a_pod_that_only_left_blocks_on_its_disk_has_an_event():
    kind, reason, message = event(on_disk=8)

    assert (kind, reason) == ("Normal", "HandOverFinished")
    assert "left 8 blocks (8.0 MiB)" in message


def test_a_pod_that_had_nothing_to_give_has_no_event():
    assert events_to_post(pool(), [HandOver(id="1", name="chat-0", finished=True)]) == {}


@pytest.mark.parametrize("cause", [Loss.NO_ROOM, Loss.NO_TAKER])
def test_a_loss_that_needs_no_cure_is_normal(cause):
    kind, _, message = event(lost=3, cause=cause)

    assert (kind, "lost 3 blocks" in message) == ("Normal", True)


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (Loss.NO_TIME, "Raise terminationGracePeriodSeconds in the pod template."),
        (Loss.INTERRUPTED, "without --force"),
        (Loss.NO_DIRECTORY, "spec.metaserver.nodeSelector"),
        ("ofALaterRelease", "ofALaterRelease."),
    ],
)
def test_any_other_loss_is_a_warning_with_its_cure(cause, words):
    kind, reason, message = event(lost=3, cause=cause)

    assert (kind, reason) == ("Warning", "HandOverCutShort")
    assert words in message


@pytest.mark.parametrize(
    ("spec", "needed", "ending"),
    [
        ({}, 90, "terminationGracePeriodSeconds in the pod template at least 90."),
        ({"handOverSeconds": 85}, 90, "terminationGracePeriodSeconds in the pod template at least 90."),
        ({"handOverSeconds": 84}, 90, "at least 90, and the pool's spec.handOverSeconds at least 85."),
        ({"handOverSeconds": 84}, None, "in the pod template, and the pool's spec.handOverSeconds."),
    ],
)
def test_the_cure_for_too_little_time_names_the_pools_limit_only_if_it_is_in_the_way(spec, needed, ending):
    assert event(pool(**spec), lost=3, cause=Loss.NO_TIME, grace_seconds_needed=needed).message.endswith(ending)
