"""With pools half full, at least 95% of the prompts still hit in full however the pods are replaced."""

import itertools

from harness.cluster import light, rollouts, vllm
from harness.cluster.kube import until
from harness.cluster.light import call

TARGET = 0.95


def test_a_rolling_update_without_a_surge(space):
    old = rollouts.start(space, 4, strategy=rollouts.NO_SURGE)
    prompts = rollouts.half_fill(space, old)

    new = rollouts.restart(space, old)

    assert rollouts.hit_share(space, new, prompts) >= TARGET
    space.wait_for("AllPodsSharing")
    assert not space.faults()


def test_a_change_of_size(space):
    old = rollouts.start(space, 4)
    prompts = rollouts.half_fill(space, old)
    capacity = space.sidecar(old[0], "/v1/classes")["capacityBlocks"]

    space.patch("kvpools", "chat", {"spec": {"size": "96Mi"}})
    space.wait_for("RestartNeeded")
    new = rollouts.restart(space, old)

    assert rollouts.hit_share(space, new, prompts) >= TARGET
    assert all(space.sidecar(pod, "/v1/classes")["capacityBlocks"] > capacity for pod in new)
    space.wait_for("AllPodsSharing")
    assert space.faults() == {"RestartNeeded"}


def test_scaling_from_four_pods_to_two(space):
    four = rollouts.start(space, 4)
    prompts = rollouts.half_fill(space, four)

    space.patch("deployments", "chat", {"spec": {"replicas": 2}})
    two = rollouts.settled(space, 2)

    assert rollouts.hit_share(space, two, prompts) >= TARGET
    assert [rollouts.event_of(space, pod)[0] for pod in four if pod not in two] == ["Normal", "Normal"]
    space.wait_for("AllPodsSharing")
    assert not space.faults()


def test_a_rolling_update_that_is_over_before_any_new_engine_attaches(space):
    engine = light.engine(env={"ATTACH_LATER": "1"})
    del engine["readinessProbe"]  # so a pod counts as Ready at once

    def attach(pods):
        for pod in pods:
            until(lambda pod=pod: call(space, pod, "/start"))

    old = rollouts.start(space, 4, engine=engine)
    attach(old)
    prompts = rollouts.half_fill(space, old)

    new = rollouts.restart(space, old)

    assert {rollouts.event_of(space, pod)[0] for pod in old} == {"Normal"}
    until(lambda: space.members().keys() == set(new))
    assert not any(member["engines"] for member in space.members().values())
    space.wait_for("PodsStarting")
    attach(new)
    assert rollouts.hit_share(space, new, prompts) >= TARGET
    space.wait_for("AllPodsSharing")
    assert not space.faults()


def test_a_rolling_update_of_real_vllm(space):
    pool, deployment, _ = vllm.chat_example()
    pool["spec"] = {"size": "256Mi"}
    deployment["spec"]["strategy"] = rollouts.SURGE
    del deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]  # as in the example
    space.apply(pool, deployment)
    old = vllm.ready_pods(space, "app=chat", 2)
    space.wait_sharing(*old)
    blocks = 4  # of each prompt, which has a token more. With its answer it fills no further block.
    capacity = sum(space.sidecar(pod, "/v1/classes")["capacityBlocks"] for pod in old)
    prompts = [list(range(1000 + n, 1001 + n + blocks * vllm.BLOCK)) for n in range(capacity // 2 // blocks)]

    def answers(pods):
        asked = [vllm.complete(space, f"pods/{pod}", prompt) for prompt, pod in zip(prompts, itertools.cycle(pods))]
        return [choice["token_ids"] for choice, _ in asked], [cached for _, cached in asked]

    cold, cached = answers(old)
    assert set(cached) == {0}
    until(lambda: space.listed() == len(prompts) * blocks)

    new = rollouts.restart(space, old, seconds=vllm.START_SECONDS)
    space.wait_sharing(*new)
    warm, cached = answers(new)

    hits = cached.count(blocks * vllm.BLOCK)
    print(f"{hits} of {len(prompts)} prompts hit in full")
    assert warm == cold
    assert hits >= TARGET * len(prompts)
    assert {rollouts.event_of(space, pod)[0] for pod in old} == {"Normal"}
    space.wait_for("AllPodsSharing")
    assert not space.faults()


def test_with_hand_over_off_a_rolling_update_loses_every_prompt(space):
    old = rollouts.start(space, 2, handOverSeconds=0)
    prompts = rollouts.half_fill(space, old)

    new = rollouts.restart(space, old)

    assert rollouts.hit_share(space, new, prompts) == 0
    space.wait_for("AllPodsSharing")
    assert rollouts.hand_over_events(space) == []
