"""examples/router.yaml, with a small model and engines whose own cache holds only one or two chats."""

import random
from concurrent.futures import ThreadPoolExecutor

import yaml

from harness.cluster.kube import until
from harness.cluster.release import ROOT
from harness.cluster.vllm import BLOCK, MODEL, START_SECONDS, on_this_cluster, ready_pods
from harness.routers.real import ROUTERS

ENGINES = ("engine-0", "engine-1")
CHATS = 8
WORDS = "river stone harbour lantern meadow copper window garden thunder saddle".split()  # noqa: SIM905


def example():
    manifests = list(yaml.safe_load_all((ROOT / "examples/router.yaml").read_text()))
    pool, engines, router = (
        next(each["spec"] for each in manifests if each["kind"] == kind)
        for kind in ("KVPool", "StatefulSet", "Deployment")
    )
    pool["size"] = "512Mi"
    [engine] = engines["template"]["spec"]["containers"]
    del engine["resources"]
    engine["args"][:2] = [MODEL, "--max-model-len=512", "--dtype=float32", "--enforce-eager"]
    engine["args"].append(f"--kv-cache-memory-bytes={26 << 20}")
    pod = router["template"]["spec"]
    del pod["initContainers"], pod["containers"][0]["resources"]  # pods cannot download, so the node has the package
    [packages] = ROUTERS.resolve().glob("lib/*/site-packages")
    pod["volumes"] = [{"name": "router", "hostPath": {"path": str(packages)}}]
    return on_this_cluster(manifests)


class Chat:
    def __init__(self, space, seed):
        self._space, self._random, self._messages, self._tokens = space, random.Random(seed), [], 0

    def take_turn(self):
        """Return whether all of the previous turn's prompt was a hit."""
        words = self._random.choices(WORDS, k=5 if self._messages else 220)
        self._messages.append({"role": "user", "content": " ".join(words)})
        body = {"model": MODEL, "messages": self._messages, "max_tokens": 4, "temperature": 0}
        reply = self._space.ask("services/routed:8000", "/v1/chat/completions", body)
        self._messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        earlier, self._tokens = self._tokens, reply["usage"]["prompt_tokens"]
        return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0) >= earlier // BLOCK * BLOCK


def total(space, counter):
    return [space.sidecar(pod, "/v1/stats")[counter] for pod in ENGINES]


def subscriptions(space):
    """Count the router's open connections to the engines' events."""
    table = space.kubectl("exec", "deployment/router", "--", "cat", "/proc/net/tcp").stdout
    return table.count(f":{5557:04X} 01 ")


def play(space, seeds):
    """Start chats two at a time, so that both pods get some. Then each later turn should find its own pod."""
    chats, before = [Chat(space, seed) for seed in seeds], total(space, "localHits")
    with ThreadPoolExecutor(2) as users:
        list(users.map(Chat.take_turn, chats))
    fetched = total(space, "peerHits")
    hits = [chat.take_turn() for _ in range(2) for chat in chats]
    loaded = [now - then for now, then in zip(total(space, "localHits"), before, strict=True)]
    print(f"{sum(hits)} of {len(hits)} later turns hit. The pods loaded {loaded} blocks from their own pools.")
    assert all(hits)
    assert total(space, "peerHits") == fetched
    assert min(loaded) > 2 * CHATS


def test_chats_return_to_the_pod_whose_pool_has_them_also_after_a_pod_is_replaced(space):
    space.apply(*example())
    ready_pods(space, "app=routed", 3)
    space.wait_sharing(*ENGINES, pool="routed")
    until(lambda: space.ask("services/routed:8000", "/v1/models"))
    play(space, range(CHATS))

    old = space.get("pods", "engine-1")["metadata"]["uid"]
    space.delete("pods", "engine-1")
    until(lambda: (space.get("pods", "engine-1") or {"metadata": {"uid": old}})["metadata"]["uid"] != old)
    ready_pods(space, "app=routed", 3)
    space.wait_sharing(*ENGINES, pool="routed")
    workers = "services/routed:8000", "/workers"
    until(lambda: all(each["is_healthy"] for each in space.ask(*workers)["workers"]), START_SECONDS)
    until(lambda: subscriptions(space) == len(ENGINES), START_SECONDS)  # it first waits out a connect to the old pod
    play(space, range(CHATS, 2 * CHATS))
