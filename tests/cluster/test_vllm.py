"""Real vLLM pods, from the examples' own manifests."""

import json
import re
import shutil
from pathlib import Path

import yaml

from harness.cluster.kube import run, until
from harness.cluster.release import ROOT
from harness.cluster.vllm import BLOCK, START_SECONDS, chat_example, complete, on_this_cluster, ready_pods

PROMPT = "Paris is the capital of France, and the river Seine flows through it. " * 10


def blocks(space, pod, kind):
    return space.sidecar(pod, "/v1/classes")["classes"][kind]["blocks"]


def follow_the_readme(space, folder):
    """Run the README's commands after its `kubectl apply`, in this namespace. Return what the last one prints."""
    [commands] = re.findall(
        r"^kubectl apply -f examples/chat.yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.S | re.M
    )
    (folder / "kubectl").write_text(f'#!/bin/sh\nexec {shutil.which("kubectl")} --namespace {space.name} "$@"\n')
    (folder / "kubectl").chmod(0o755)
    script = f"PATH={folder}:$PATH; trap 'kill $(jobs -p)' EXIT\n{commands}"
    printed = run("bash", "-ec", script, seconds=START_SECONDS).stdout
    return json.loads(printed[printed.index("{") : printed.rindex("}") + 1])


def test_a_prompt_that_one_pod_computed_is_a_hit_on_the_other(space, tmp_path):
    pool, deployment, service = chat_example()
    pool["spec"] = {"size": "128Mi", "hugePageSize": "2Mi"}
    space.apply(deployment, pool, service)
    assert follow_the_readme(space, tmp_path)["policy"] == "two-class"
    first, second = ready_pods(space, "app=chat", 2)
    space.wait_sharing(first, second)

    cold, cached = complete(space, f"pods/{first}", PROMPT)
    assert cached == 0
    prompt_blocks = len(cold["prompt_token_ids"]) // BLOCK
    until(lambda: space.listed() >= prompt_blocks)
    warm, cached = complete(space, f"pods/{second}", PROMPT)

    assert cached == prompt_blocks * BLOCK > 0
    assert warm["text"] == cold["text"]
    assert (blocks(space, first, "retained") >= prompt_blocks, blocks(space, first, "reclaimable")) == (True, 0)
    assert blocks(space, second, "reclaimable") == prompt_blocks
    until(lambda: space.status().get("hitRate") and space.condition("Sharing")["status"] == "True")
    table = dict(zip(*map(str.split, space.kubectl("get", "kvpools").stdout.splitlines()), strict=True))
    assert (table["READY"], table["SHARING"], table["MEMBERS"]) == ("True", "True", "2")
    assert float(table["HIT-RATE"]) > 0
    assert float(table["REDUNDANCY"]) > 1

    # A new sidecar container gets its hugepages only if the engine gives the old ones back.
    space.kubectl("exec", second, "-c", "kvpool", "--", "sh", "-c", "kill 1")
    until(lambda: space.get("pods", second)["status"]["initContainerStatuses"][-1]["restartCount"])
    space.wait_sharing(second)
    assert complete(space, f"pods/{second}", PROMPT)[0]["text"] == cold["text"]

    space.delete("kvpools", "chat")
    owned = "app.kubernetes.io/name=kvpool-metaserver"
    until(lambda: not space.kubectl("get", "all,secrets", "-l", owned, "-o", "name").stdout)
    answers = [complete(space, f"pods/{pod}", "Rome is")[0]["text"] for pod in (first, second)]
    assert answers[0] == answers[1] != ""


def test_the_prefill_decode_example_serves_and_prefill_hits_what_decode_saved(space):
    overlay = run("kubectl", "kustomize", str(Path(__file__).with_name("cpu-overlay"))).stdout
    space.apply(*on_this_cluster(list(yaml.safe_load_all(overlay))))
    ready_pods(space, "app=pd", 3)
    space.wait_sharing("prefill-0", "decode-0", pool="pd")
    until(lambda: space.ask("services/pd-proxy:8000", "/v1/models"))
    assert {name: each["role"] for name, each in space.members("pd").items()} == {
        "prefill-0": "prefill",
        "decode-0": "decode",
    }

    turn, _ = complete(space, "services/pd-proxy", PROMPT, tokens=2 * BLOCK)
    history = turn["prompt_token_ids"] + turn["token_ids"]
    prompt_blocks, all_blocks = len(turn["prompt_token_ids"]) // BLOCK, (len(history) - 1) // BLOCK
    until(lambda: blocks(space, "prefill-0", "reclaimable") == prompt_blocks)
    until(lambda: space.listed("pd") == all_blocks)
    _, cached = complete(space, "services/pd-proxy", [*history, 30, 31])

    assert cached == all_blocks * BLOCK
    until(lambda: space.sidecar("prefill-0", "/v1/stats")["peerHits"] == all_blocks - prompt_blocks)
    space.wait_for("AllPodsSharing", "pd")
