"""A real Prometheus that finds daemons on loopback as it would find their pods.

The pods are the operator's own, and the relabelling is the chart's. This file stands in for what lies between them:
Prometheus's pod discovery, and the Prometheus Operator's translation of a PodMonitor.
"""

import json
import re
import subprocess
from contextlib import contextmanager

import httpx
import msgspec

from harness.support import eventually
from kvpool_operator.injection.inject import injected
from kvpool_operator.kube.models import Image, KVPool
from kvpool_operator.resources.metaserver import metaserver_deployment
from tests.monitoring.chart import all_objects, monitoring_objects

NAMESPACE, POOL = "serving", "chat"

_META = "__meta_kubernetes_"
_IMAGE = Image("kvpool", "IfNotPresent")
_SPEC = {
    "size": "1Gi",
    "reclaim": {"policy": "two-class", "ownerThreshold": 3},
    "decodeCheckpoints": 0,
    "salt": "",
    "sidecar": {"port": 7470},
    "metaserver": {},
}
_POOL = msgspec.convert({"metadata": {"name": POOL, "namespace": NAMESPACE}, "spec": _SPEC}, KVPool)


def metaserver_targets(name, daemon):
    return _targets(name, metaserver_deployment(_POOL, _IMAGE)["spec"]["template"], daemon, "Running")


def engine_targets(name, daemon, phase="Running"):
    pod = {
        "metadata": {"labels": {"kvpool.io/pool": POOL, "app.kubernetes.io/instance": "the-users-own"}},
        "spec": {"containers": [{"name": "vllm", "ports": [{"name": "http", "containerPort": 8000}]}]},
    }
    return _targets(name, injected(pod, _POOL, _IMAGE), daemon, phase)


def operator_targets(name, replica):
    (deployment,) = (each for each in all_objects() if each["kind"] == "Deployment")
    return _targets(name, deployment["spec"]["template"], replica, "Running", namespace="kvpool-system")


def _targets(name, pod, daemon, phase, namespace=NAMESPACE):
    """One for each port of each container, init containers too. All lead to the daemon, so a wrong one shows twice."""
    labels = {"namespace": namespace, "pod_name": name, "pod_phase": phase}
    for label, value in pod["metadata"]["labels"].items():
        labels |= {f"pod_label_{_plain(label)}": value, f"pod_labelpresent_{_plain(label)}": "true"}
    ports = [
        {"pod_container_name": container["name"], "pod_container_port_name": port["name"]}
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        for port in container.get("ports", [])
    ]
    return [
        {"targets": [daemon.admin], "labels": {_META + label: value for label, value in (labels | port).items()}}
        for port in ports
    ]


def _plain(label):
    return re.sub(r"\W", "_", label)


def _scrape_config(monitor, targets):
    name, spec = "{namespace}/{name}".format(**monitor["metadata"]), monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    kept = {"pod_container_port_name": endpoint["port"]}
    if not spec.get("namespaceSelector", {}).get("any"):
        kept["namespace"] = monitor["metadata"]["namespace"]
    for label, value in spec["selector"].get("matchLabels", {}).items():
        kept[f"pod_label_{_plain(label)}"] = value
    for expression in spec["selector"].get("matchExpressions", []):
        assert expression["operator"] == "Exists"
        kept[f"pod_labelpresent_{_plain(expression['key'])}"] = "true"
    copied = {"namespace": "namespace", "container": "pod_container_name", "pod": "pod_name"}
    steps = [
        *({"action": "keep", "source_labels": [_META + label], "regex": value} for label, value in kept.items()),
        *({"target_label": label, "source_labels": [_META + source]} for label, source in copied.items()),
        {"target_label": "job", "replacement": name},
        {"target_label": "endpoint", "replacement": endpoint["port"]},
        *({key.replace("Label", "_label"): value for key, value in step.items()} for step in endpoint["relabelings"]),
    ]
    return {
        "job_name": name,
        "static_configs": targets,
        "relabel_configs": steps,
        "honor_labels": endpoint.get("honorLabels", False),
    }


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, route, **parameters):
        answer = httpx.get(f"http://{self._address}/api/v1/{route}", params=parameters, timeout=30, trust_env=False)
        assert answer.is_success, answer.text
        return answer.json()["data"]

    def query(self, expression):
        """Return a pair of labels and value for each series."""
        return [(each["metric"], float(each["value"][1])) for each in self.get("query", query=expression)["result"]]

    def is_ready(self):
        try:
            return httpx.get(f"http://{self._address}/-/ready", timeout=30, trust_env=False).is_success
        except httpx.TransportError:
            return False


@contextmanager
def scraping(targets, *, folder, port):
    *monitors, rule = sorted(monitoring_objects("podMonitor=true", "alerts=true"), key=lambda each: each["kind"])
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [_scrape_config(monitor, targets) for monitor in monitors],
    }
    (folder / "rules.json").write_text(json.dumps(rule["spec"]))
    (folder / "config.json").write_text(json.dumps(config))
    address = f"127.0.0.1:{port}"
    flags = ["--config.file=config.json", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=folder) as process:
        try:
            prometheus = Prometheus(address)
            eventually(prometheus.is_ready, 60)
            yield prometheus
        finally:
            process.kill()
