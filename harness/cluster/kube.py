"""The cluster that KUBECONFIG names. Pods are reached through the API server, so the tests can run from anywhere."""

import contextlib
import json
import subprocess
import time

import httpx

from harness.support import eventually

PATIENCE = 120
GROUPS = {
    "kvpools": "apis/kvpool.io/v1alpha1",
    "deployments": "apis/apps/v1",
    "replicasets": "apis/apps/v1",
    "leases": "apis/coordination.k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
}


def until(predicate, seconds=PATIENCE):
    """Like `eventually`, at a pace that leaves the API server some CPU."""
    return eventually(lambda: predicate() or time.sleep(0.3), seconds)


def run(*command, stdin=None, check=True, seconds=300):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=seconds)
    assert not (check and done.returncode), f"{' '.join(command)}: {done.stdout}{done.stderr}"
    return done


@contextlib.contextmanager
def api_server():
    """A client behind `kubectl proxy`, which takes care of any kind of credentials."""
    with subprocess.Popen(["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as proxy:
        try:
            address = proxy.stdout.readline().split()[-1].decode()
            with httpx.Client(base_url=f"http://{address}", timeout=PATIENCE, trust_env=False) as client:
                yield client
        finally:
            proxy.terminate()


def checked(reply):
    assert reply.is_success, f"{reply.request.url}: {reply.status_code} {reply.text}"
    return reply.json()


class Namespace:
    def __init__(self, http, name):
        self.http, self.name = http, name

    @classmethod
    def new(cls, http, **labels):
        made = checked(
            http.post("/api/v1/namespaces", json={"metadata": {"generateName": "kvpool-test-", "labels": labels}})
        )
        space = cls(http, made["metadata"]["name"])
        until(lambda: space.get("serviceaccounts", "default"))
        return space

    def remove(self):
        for plural in ("deployments", "kvpools", "pods"):  # the namespace's controller would start seconds later
            self.http.delete(self.path(plural))
        self.http.delete(f"/api/v1/namespaces/{self.name}")

    def path(self, plural, name=""):
        return f"/{GROUPS.get(plural, 'api/v1')}/namespaces/{self.name}/{plural}/{name}".rstrip("/")

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.name, *arguments, **options)

    def apply(self, *manifests):
        return self.kubectl(
            "apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        )

    def post(self, manifest, **query):
        return self.http.post(self.path(manifest["kind"].lower() + "s"), json=manifest, params=query)

    def create(self, *manifests):
        return [checked(self.post(manifest)) for manifest in manifests][-1]

    def get(self, plural, name):
        reply = self.http.get(self.path(plural, name))
        return None if reply.status_code == 404 else checked(reply)

    def all(self, plural, selector=""):
        found = checked(self.http.get(self.path(plural), params={"labelSelector": selector}))["items"]
        return [each for each in found if "deletionTimestamp" not in each["metadata"]]

    def patch(self, plural, name, change):
        headers = {"Content-Type": "application/merge-patch+json"}
        return checked(self.http.patch(self.path(plural, name), content=json.dumps(change), headers=headers))

    def delete(self, plural, name):
        checked(self.http.delete(self.path(plural, name)))

    def replace_pod(self, manifest):
        name = manifest["metadata"]["name"]
        self.delete("pods", name)
        until(lambda: not self.get("pods", name))
        self.create(manifest)

    def ask(self, target, route, body=None):
        """Call `target`, such as pods/a:7470. Return None unless it answers with success."""
        url = f"{self.path(target)}/proxy{route}"
        reply = self.http.get(url) if body is None else self.http.post(url, json=body)
        return reply.json() if reply.is_success else None

    def sidecar(self, pod, route, port=7470):
        return self.ask(f"pods/{pod}:{port}", route)

    def members(self, pool="chat"):
        listed = self.ask(f"services/{pool}-metaserver:kvpool-admin", "/v1/members") or []
        return {member["name"]: member for member in listed}

    def listed(self, pool="chat"):
        """The number of distinct blocks in the directory."""
        return self.ask(f"services/{pool}-metaserver:kvpool-admin", "/v1/redundancy")["blocks"]

    def status(self, pool="chat"):
        return self.get("kvpools", pool).get("status", {})

    def condition(self, kind, pool="chat"):
        """Empty until the operator has seen the latest spec."""
        found = self.get("kvpools", pool)
        for condition in found.get("status", {}).get("conditions", []):
            if (condition["type"], condition["observedGeneration"]) == (kind, found["metadata"]["generation"]):
                return condition
        return {}

    def wait_for(self, reason, pool="chat", *, kind="Sharing", seconds=PATIENCE):
        return until(lambda: (found := self.condition(kind, pool)).get("reason") == reason and found, seconds)

    def wait_sharing(self, *pods, pool="chat", seconds=PATIENCE):
        def attached():
            members = self.members(pool)
            return all(
                pod in members and members[pod]["engines"] and members[pod]["transport"] == "tcp" for pod in pods
            )

        until(attached, seconds)

    def events(self, pool="chat"):
        return [
            event
            for event in self.all("events")
            if (event["involvedObject"]["kind"], event["involvedObject"]["name"]) == ("KVPool", pool)
        ]

    def warnings(self, pool="chat"):
        return [(event["reason"], event["message"]) for event in self.events(pool) if event["type"] == "Warning"]

    def faults(self):
        """The reasons of all warnings, less those that an overloaded machine brings about by itself."""
        slowness = {"MetaserverUnreachable", "SidecarNotJoined", "EngineNotAttached", "TransportUnavailable"}
        return {reason for reason, _ in self.warnings()} - slowness

    def describe(self):
        """What a failed test prints."""
        said = [self.kubectl("get", "pods", "-o", "wide").stdout]
        said += [f"{pool['metadata']['name']}: {pool.get('status')}" for pool in self.all("kvpools")]
        for pod in self.all("pods"):
            logs = self.kubectl(
                "logs", pod["metadata"]["name"], "--all-containers", "--prefix", "--tail=80", check=False
            )
            said.append(logs.stdout + logs.stderr)
        return "\n".join(said)


def is_ready(pod):
    return {"type": "Ready", "status": "True"} in [
        {"type": each["type"], "status": each["status"]} for each in pod["status"].get("conditions", [])
    ]
