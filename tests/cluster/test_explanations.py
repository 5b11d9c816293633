"""Produce each cause of no hits, see its message, apply the cure that the message gives, and see it clear.

Each cause is a generator with a pool of its own: it produces the fault, yields what must be said of it, and cures it.
Most faults count only once they have lasted a while, so all are produced before the first test.
"""

import json

import pytest

from harness.cluster import light
from harness.cluster.kube import PATIENCE, Namespace, until
from harness.cluster.light import BLOCKS, call, engine
from harness.cluster.release import IMAGE


def not_injected(space, pool, pod):
    unlabelled = pod()
    space.create(light.pool(pool), unlabelled | {"metadata": {"name": pool}})
    space.patch("pods", pool, {"metadata": unlabelled["metadata"]})
    yield "SidecarNotInjected", "restart the workload"
    space.replace_pod(pod())


def hugepages(space, pool, pod):
    space.create(light.pool(pool, size="1Ti", hugePageSize="2Mi"), pod())
    yield "InsufficientHugepages", "lack of free hugepages-2Mi", "lower spec.size"
    space.patch("kvpools", pool, {"spec": {"size": "16Mi"}})
    space.replace_pod(pod())


def image(space, pool, pod):
    space.create(light.pool(pool, sidecar={"image": "Not/A/Valid/Name"}), pod())
    yield "SidecarNotStarting", "Check the image"
    space.patch("kvpools", pool, {"spec": {"sidecar": {"image": IMAGE}}})
    space.replace_pod(pod())


def memory(space, pool, pod):
    space.create(light.pool(pool, size="15Ti", sidecar={"resources": {"requests": {"memory": "64Mi"}}}), pod())
    yield "SidecarOutOfMemory", "this machine has", "lower the pool's size"
    status = space.get("pods", pool)["status"]
    assert all(each["ready"] for each in status["containerStatuses"] + status["initContainerStatuses"])
    assert status["initContainerStatuses"][-1]["restartCount"] == 0
    space.patch("kvpools", pool, {"spec": {"size": "16Mi"}})
    space.replace_pod(pod())


def killed(space, pool, pod):
    space.create(light.pool(pool), pod())
    space.wait_sharing(pool, pool=pool)
    space.kubectl(
        "exec", pool, "-c", "kvpool", "--", "sh", "-c", "head -c 1G /dev/zero >/kvpool/memory/ballast", check=False
    )
    yield "SidecarOutOfMemory", "the sidecar was killed, as a rule for lack of memory", "resources.limits.memory"
    space.patch("kvpools", pool, {"spec": {"sidecar": {"resources": {"limits": {"memory": "2Gi"}}}}})
    space.replace_pod(pod())


def newer_spec(space, pool, pod):
    space.create(light.pool(pool), pod())
    space.patch("kvpools", pool, {"spec": {"salt": "new"}})
    yield "RestartNeeded", "a change of salt", "restart the workload"
    space.replace_pod(pod())


def stood_down(space, pool, pod):
    space.create(light.pool(pool), pod(engine(env={"PLUGIN_MEETS_VLLM": "0.9.2"})))
    yield "PluginStoodDown", "vLLM 0.9.2", "Use an image with"
    space.replace_pod(pod())


def never_attached(space, pool, pod):
    space.create(light.pool(pool), pod(engine(command=["sh", "-c", 'PYTHONPATH=/app exec python -c "$PROGRAM"'])))
    yield "EngineNotAttached", "keeps the PYTHONPATH"
    space.replace_pod(pod())


def hashes(space, pool, pod):
    space.create(light.pool(pool), light.pod("a-hashes", pool=pool))
    space.create(pod(engine(env={"PARTS": json.dumps({"hashing": "sha256, seed 7"})})))
    yield "HashSettingsDiffer", "'sha256, seed 7', not 'sha256' as on a-hashes", "PYTHONHASHSEED"
    space.replace_pod(pod())


def fingerprints(space, pool, pod):
    space.create(light.pool(pool), light.pod("a-fingerprints", pool=pool))
    space.create(pod(engine(env={"PARTS": json.dumps({"dtype": "float16"})})))
    yield "FingerprintsDiffer", "dtype is 'float16', not 'bfloat16' as on a-fingerprints", "Start the engines alike"
    space.replace_pod(pod())


def unreachable(space, pool, pod):
    router = engine(securityContext={"runAsUser": 0, "capabilities": {"add": ["NET_ADMIN"]}})
    space.create(light.pool(pool), pod(), light.pod("reader", router, pool=pool))
    space.wait_sharing(pool, "reader", pool=pool, seconds=2 * PATIENCE)
    ip = space.get("pods", pool)["status"]["podIP"]
    assert until(lambda: call(space, "reader", "/block", ip, True))
    light.save(space, pool, "prompt")

    def misses_for_that_reason():
        assert call(space, "reader", "/load", "prompt", BLOCKS) == 0
        return space.members(pool)["reader"]["unreachablePeers"]

    until(misses_for_that_reason)
    yield "PeerUnreachable", "reader cannot fetch", "ports 7471 to 7479"
    assert call(space, "reader", "/block", ip, False)
    light.expect_hit(space, "reader", "prompt")


CAUSES = {
    cause.__name__.replace("_", "-"): cause
    for cause in (
        *(killed, not_injected, image, newer_spec, stood_down, memory, hashes, fingerprints),
        *(hugepages, never_attached, unreachable),
    )
}


@pytest.fixture(scope="module")
def faults(http):
    space = Namespace.new(http)
    try:
        started = {
            pool: cause(space, pool, lambda *containers, pool=pool: light.pod(pool, *containers, pool=pool))
            for pool, cause in CAUSES.items()
        }
        yield space, {pool: (steps, next(steps)) for pool, steps in started.items()}
    finally:
        space.remove()


@pytest.mark.parametrize("pool", list(CAUSES)[::-1])  # the last first: a sidecar soon forgets a fetch that failed
def test_a_cause_shows_its_message_and_its_cure_clears_it(faults, pool):
    space, produced = faults
    steps, (reason, *words) = produced[pool]

    condition = space.wait_for(reason, pool)
    assert condition["status"] == "False"
    assert [each for each in (f"Pod {pool}: ", *words) if each not in condition["message"]] == [], condition
    until(lambda: (reason, condition["message"]) in space.warnings(pool))

    next(steps, None)
    assert space.wait_for("AllPodsSharing", pool)["status"] == "True"
