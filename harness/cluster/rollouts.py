"""Replace or remove the pods of the Deployment `chat`, and count the prompts that survive it."""

import itertools
import time

from harness.cluster import light
from harness.cluster.kube import PATIENCE, checked, is_ready, until
from harness.cluster.light import BLOCKS, call

SIZE = "64Mi"
GRACE_SECONDS = 90
SURGE = {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
NO_SURGE = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}


def settled(space, replicas, *, without=(), seconds=PATIENCE):
    """Wait until so many pods are Ready and all others have gone, and return their names."""

    def pods():
        found = checked(space.http.get(space.path("pods"), params={"labelSelector": "app=chat"}))["items"]
        names = [pod["metadata"]["name"] for pod in found]
        staying = all(is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in found)
        return len(names) == replicas and staying and not set(names) & set(without) and names

    return until(pods, seconds)


def restart(space, pods, seconds=2 * PATIENCE):
    space.kubectl("rollout", "restart", "deployment/chat")
    return settled(space, len(pods), without=pods, seconds=seconds)


def start(space, replicas, *, strategy=SURGE, engine=None, grace=GRACE_SECONDS, **pool):
    deployment = light.deployment("chat", engine or light.engine(), replicas=replicas, strategy=strategy)
    deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = grace
    space.create(light.pool(size=SIZE, **pool), deployment)
    return settled(space, replicas)


def half_fill(space, pods):
    """Give each pod prompts of its own, and return them all."""
    space.wait_sharing(*pods)
    prompts = []
    for pod in pods:
        for number in range(space.sidecar(pod, "/v1/classes")["capacityBlocks"] // 2 // BLOCKS):
            prompts.append(f"{pod}/{number}")
            light.save(space, pod, prompts[-1])
    until(lambda: space.listed() == len(prompts) * BLOCKS)
    return prompts


def hit_share(space, pods, prompts):
    """Ask once for each prompt, at the pods in turn. Return the share that hit in full; no byte may be wrong."""
    space.wait_sharing(*pods)
    loaded = [call(space, pod, "/load", prompt, BLOCKS) for prompt, pod in zip(prompts, itertools.cycle(pods))]
    assert set(loaded) <= set(range(BLOCKS + 1))
    print(f"{loaded.count(BLOCKS)} of {len(prompts)} prompts hit in full")
    return loaded.count(BLOCKS) / len(prompts)


def hand_over_events(space, pod=None):
    prefix = f"Pod {pod}: " if pod else ""
    return [
        event
        for event in space.events()
        if event["reason"].startswith("HandOver") and event["message"].startswith(prefix)
    ]


def event_of(space, pod):
    """Wait for the one Event of a pod's hand-over, and return its type, reason and message."""
    [event] = until(lambda: hand_over_events(space, pod))
    print(event["message"])
    return event["type"], event["reason"], event["message"]


def wait_gone(space, pod, seconds):
    began = time.monotonic()
    until(lambda: not space.get("pods", pod), seconds)
    print(f"{pod} was gone after {time.monotonic() - began:.1f} s")
