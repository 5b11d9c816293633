"""Manifests of small pools and of pods that run light_engine.py, and calls to those pods."""

from pathlib import Path

from harness.cluster.kube import until
from harness.cluster.release import IMAGE

PROGRAM = Path(__file__).with_name("light_engine.py").read_text()
BLOCKS = 8


def pool(name="chat", *, sidecar=None, **spec):
    little = {"resources": {"requests": {"cpu": "10m"}}}  # so that many fit on two cores
    return {
        "apiVersion": "kvpool.io/v1alpha1",
        "kind": "KVPool",
        "metadata": {"name": name},
        "spec": {"size": "16Mi", "sidecar": little | (sidecar or {}), "metaserver": little} | spec,
    }


def disk(volume, size="64Mi", **fields):
    return {"size": size, "volume": volume} | fields


def claim_template(storage, **spec):
    return {"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": storage}}} | spec}


def engine(name="engine", *, port=8000, env=None, **fields):
    variables = {"PORT": str(port), "PROGRAM": PROGRAM} | (env or {})
    return {
        "name": name,
        "image": IMAGE,
        "command": ["sh", "-c", 'exec python -c "$PROGRAM"'],
        "env": [
            {"name": key} | ({"value": value} if isinstance(value, str) else value) for key, value in variables.items()
        ],
        "readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1, "timeoutSeconds": 10},
    } | fields


def pod(name, *containers, pool="chat", annotations=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {"kvpool.io/pool": pool},
            "annotations": {f"kvpool.io/{key}": value for key, value in (annotations or {}).items()},
        },
        "spec": {"containers": list(containers or [engine()]), "terminationGracePeriodSeconds": 1} | spec,
    }


def deployment(name, *containers, **spec):
    template = pod(name, *containers)
    labels = template["metadata"]["labels"] | {"app": name}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": template["spec"]},
        }
        | spec,
    }


def call(space, pod, route, *arguments, port=8000):
    return space.ask(f"pods/{pod}:{port}", route, list(arguments) or None)


def save(space, pod, prompt, port=8000):
    until(lambda: call(space, pod, "/save", prompt, BLOCKS, port=port) == BLOCKS)


def expect_hit(space, pod, prompt, port=8000):
    def hits():
        loaded = call(space, pod, "/load", prompt, BLOCKS, port=port)
        assert loaded != "wrong bytes"
        return loaded == BLOCKS

    until(hits)


def expect_sharing(space, source, reader, prompt):
    save(space, source, prompt)
    expect_hit(space, reader, prompt)
