"""The operator's memory and the webhook's delay with 50 pools and 500 labelled pods, on an API server with no node.

Run it with `make bench-operator`. The peer is the same pod without the label, created in turn with each labelled one.
"""

import base64
import os
import statistics
import tempfile
import time
from pathlib import Path

import yaml

from harness.cluster import light
from harness.cluster.kube import Namespace, api_server, run, until
from harness.cluster.local_operator import LocalOperator, local_operator
from harness.cluster.release import CHART, ROOT, SYSTEM, image_flags, wait_for_webhook

POOLS, PODS = 50, 500
SETTLE_SECONDS = 70  # long enough for each pool to read everything again


def register_webhook(operator: LocalOperator) -> None:
    chart = yaml.safe_load_all(run("helm", "template", CHART, "--kube-version=1.30.0", *image_flags()).stdout)
    for configuration in [each for each in chart if each and each["kind"] == "MutatingWebhookConfiguration"]:
        [webhook] = configuration["webhooks"]
        webhook["clientConfig"] = {
            "url": operator.url + webhook["clientConfig"]["service"]["path"],
            "caBundle": base64.b64encode(operator.certificate).decode(),
        }
        run("kubectl", "apply", "-f", "-", stdin=yaml.dump(configuration))


def create_pods(space: Namespace) -> tuple[list[float], list[float]]:
    """Return the milliseconds that each labelled pod took, and each plain one."""
    _, deployment, _ = yaml.safe_load_all((ROOT / "examples/chat.yaml").read_text())
    spec = deployment["spec"]["template"]["spec"]
    labelled: list[float] = []
    plain: list[float] = []
    for number in range(PODS):
        for times, labels in ((labelled, {"kvpool.io/pool": f"pool-{number % POOLS}"}), (plain, {})):
            start = time.perf_counter()
            pod = space.create({"kind": "Pod", "metadata": {"generateName": "pod-", "labels": labels}, "spec": spec})
            times.append((time.perf_counter() - start) * 1000)
            assert ("initContainers" in pod["spec"]) == bool(labels)
    return labelled, plain


def peak_megabytes(pid: int) -> float:
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def main() -> None:
    run("kubectl", "create", "namespace", SYSTEM)
    run("kubectl", "apply", "-f", str(ROOT / "crds"))
    run("kubectl", "wait", "--for=condition=Established", "crd/kvpools.kvpool.io")
    with tempfile.TemporaryDirectory() as folder, api_server() as http, local_operator(Path(folder)) as operator:
        register_webhook(operator)
        wait_for_webhook(http)
        space = Namespace.new(http)
        space.create(*(light.pool(f"pool-{number}") for number in range(POOLS)))
        until(lambda: all("status" in pool for pool in space.all("kvpools")))
        labelled, plain = create_pods(space)
        time.sleep(SETTLE_SECONDS)
        print(f"{POOLS} pools, {PODS} labelled pods; load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
        print(f"operator's peak memory: {peak_megabytes(operator.pid):.0f} MB")
        for name, times in (("with the label", labelled), ("without", plain)):
            slow = statistics.quantiles(times, n=100)[-1]
            print(f"creating a pod {name}: median {statistics.median(times):.1f} ms, 99th percentile {slow:.0f} ms")
        print(f"ratio of the medians: {statistics.median(labelled) / statistics.median(plain):.1f}")


if __name__ == "__main__":
    main()
