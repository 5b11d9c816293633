"""Manifests of pods that run real vLLM on the CPU, and calls to those pods."""

import os

import yaml

from harness.cluster.kube import is_ready, until
from harness.cluster.release import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32
START_SECONDS = 500


def on_this_cluster(manifests):
    """Swap in the CPU image. On the rig it needs the engine's folder and the model from the node."""
    mounts = {"engine": "KVPOOL_TEST_ENGINE_HOME", "models": "KVPOOL_TEST_MODEL_CACHE"}
    mounts = {name: os.environ[variable] for name, variable in mounts.items() if variable in os.environ}
    for manifest in manifests:
        if pod := manifest.get("spec", {}).get("template", {}).get("spec"):
            [container] = pod["containers"]
            pod["terminationGracePeriodSeconds"] = 1
            container["image"] = os.environ["KVPOOL_TEST_VLLM_IMAGE"]
            container["readinessProbe"] |= {"periodSeconds": 2, "timeoutSeconds": 30}
            for name, path in mounts.items():
                pod["volumes"].append({"name": name, "hostPath": {"path": path}})
                container["volumeMounts"].append({"name": name, "mountPath": f"/{name}"})
    return manifests


def chat_example():
    """Return the pool, the Deployment and the Service of examples/chat.yaml, with a small model and no GPU."""
    pool, deployment, service = yaml.safe_load_all((ROOT / "examples/chat.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    del container["resources"]
    container["command"] = [
        *("vllm", "serve", MODEL, "--dtype=float32", "--enforce-eager", "--max-model-len=1024"),
        *(f"--block-size={BLOCK}", f"--kv-cache-memory-bytes={128 << 20}", "--enable-prompt-tokens-details"),
    ]
    return on_this_cluster([pool, deployment, service])


def ready_pods(space, selector, count):
    def ready():
        pods = space.all("pods", selector)
        assert not any(each["restartCount"] for pod in pods for each in pod["status"].get("containerStatuses", []))
        return len(pods) == count and all(map(is_ready, pods)) and [pod["metadata"]["name"] for pod in pods]

    return until(ready, START_SECONDS)


def complete(space, target, prompt, tokens=8):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    answer = space.ask(f"{target}:8000", "/v1/completions", body | {"return_token_ids": True})
    return answer["choices"][0], (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
