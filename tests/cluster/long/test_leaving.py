"""When a pod starts to hand over, when it is gone, and what its Event says."""

import re

from harness.cluster import light, release, rollouts
from harness.cluster.kube import until
from harness.cluster.light import BLOCKS, call
from harness.cluster.rollouts import GRACE_SECONDS
from kvpool_operator.resources.containers import restricted

FORGET = '{"status": {"lastHandOverEvent": null}}'


def pod(name, *containers, grace=GRACE_SECONDS):
    return light.pod(name, *containers, terminationGracePeriodSeconds=grace)


def test_the_hand_over_starts_at_the_delete_while_a_slow_engine_still_serves(new_space):
    space = new_space(**{"pod-security.kubernetes.io/enforce": "restricted"})
    slow = light.engine(env={"SLOW_TO_END": "1"}, securityContext=restricted())
    space.create(
        light.pool(size=rollouts.SIZE), pod("slow", slow), pod("b", light.engine(securityContext=restricted()))
    )
    prompts = rollouts.half_fill(space, ["slow", "b"])

    space.delete("pods", "slow")

    its_blocks = len(prompts) // 2 * BLOCKS
    until(lambda: (space.members()["slow"]["handOver"] or {}).get("handedOver") == its_blocks, GRACE_SECONDS / 2)
    assert call(space, "slow", "/load", prompts[0], BLOCKS) == BLOCKS
    space.wait_for("AllPodsSharing")
    assert call(space, "slow", "/end")
    rollouts.wait_gone(space, "slow", GRACE_SECONDS / 4)
    assert rollouts.hit_share(space, ["b"], prompts) >= 0.95
    assert rollouts.event_of(space, "slow")[:2] == ("Normal", "HandOverFinished")
    assert not space.faults()


def test_the_last_pod_leaves_at_once_and_its_event_is_posted_once_across_restarts_of_the_operator(http, space):
    space.create(light.pool(size=rollouts.SIZE), pod("last"))
    prompts = rollouts.half_fill(space, ["last"])

    space.delete("pods", "last")

    rollouts.wait_gone(space, "last", GRACE_SECONDS / 4)
    kind, reason, message = rollouts.event_of(space, "last")
    assert (kind, reason) == ("Normal", "HandOverFinished")
    assert f"lost {len(prompts) * BLOCKS} blocks" in message
    name = until(lambda: space.status().get("lastHandOverEvent"))

    # As if the operator had ended before it wrote the status.
    space.kubectl("patch", "kvpool", "chat", "--subresource=status", "--type=merge", "-p", FORGET)
    until(lambda: space.status().get("lastHandOverEvent") == name)
    assert len(rollouts.hand_over_events(space)) == 1

    space.delete("events", name)  # as the API server does after an hour
    with release.operator_stopped(http):
        space.patch("kvpools", "chat", {"spec": {"salt": "so that the new operator writes a status"}})
    space.wait_for("Serving", kind="Ready")
    assert rollouts.hand_over_events(space) == []


def test_too_little_time_is_a_warning_that_names_both_limits(space):
    throttled = {"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "200m"}}}  # far below 1 GiB in 2 s
    space.create(light.pool(size="1100Mi", handOverSeconds=2, sidecar=throttled), pod("a"), pod("b"))
    space.wait_sharing("a", "b")
    for number in range(64):
        until(lambda prompt=number: call(space, "a", "/save", prompt, 256) == 256)

    space.delete("pods", "a")

    rollouts.wait_gone(space, "a", GRACE_SECONDS / 4)
    kind, reason, message = rollouts.event_of(space, "a")
    assert (kind, reason) == ("Warning", "HandOverCutShort")
    assert re.search(r"time ran out.*terminationGracePeriodSeconds.*spec\.handOverSeconds", message)
