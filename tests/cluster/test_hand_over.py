"""The cache survives a rolling update. long/ has the other ways to lose pods."""

import subprocess

from harness.cluster import rollouts


def test_prompts_still_hit_after_a_rolling_update_with_a_surge_and_each_pod_says_so(space):
    old = rollouts.start(space, 3)
    prompts = rollouts.half_fill(space, old)

    follow = ["kubectl", "logs", "--namespace", space.name, old[0], "-c", "kvpool", "--follow"]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as logs:
        try:
            new = rollouts.restart(space, old)
            log, _ = logs.communicate(timeout=30)
        finally:
            logs.kill()

    assert rollouts.hit_share(space, new, prompts) >= 0.95
    events = [rollouts.event_of(space, pod) for pod in old]
    assert {(kind, reason) for kind, reason, _ in events} == {("Normal", "HandOverFinished")}
    sentence = events[0][2].removeprefix(f"Pod {old[0]}: ")
    assert sentence in log
    assert sentence in space.kubectl("describe", "kvpool", "chat").stdout
    space.wait_for("AllPodsSharing")
    assert not space.faults()
