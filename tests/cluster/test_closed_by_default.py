"""What injection gives to which container, and what it leaves alone."""

import json
import os

from harness.cluster import light, release
from harness.cluster.kube import Namespace, checked, is_ready, until
from harness.cluster.light import call, engine, expect_hit, expect_sharing, save

RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
LOCKED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
NON_ROOT = {"runAsNonRoot": True, "runAsUser": 2000, "seccompProfile": {"type": "RuntimeDefault"}}
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"

# The size of the pages behind each shared mapping of 16 MiB in the container's first process, in KiB.
PAGE_SIZES = r"""
import re
print(*re.findall(r" rw-s .*\nSize: +16384 kB\nKernelPageSize: +(\d+)", open("/proc/1/smaps").read()))
"""
KILL_DAEMON = "import psutil; [daemon] = psutil.Process(1).children(); daemon.kill(); daemon.wait()"


def python_in(space, pod, container, program):
    return space.kubectl("exec", pod, "-c", container, "--", "python3", "-c", program).stdout.strip()


def sidecar_restarts(space, pod):
    return space.get("pods", pod)["status"]["initContainerStatuses"][-1]["restartCount"]


def test_the_second_container_has_no_socket_and_no_variables(space):
    manifest = light.pod("a", engine(securityContext={"runAsUser": 1234}), engine("logs", port=8001))
    unlabelled = checked(space.post(manifest | {"metadata": {"name": "a"}}, dryRun="All"))
    space.create(light.pool())

    pod = space.create(manifest)

    save(space, "a", "prompt")
    variables = until(lambda: call(space, "a", "/env", port=8001))
    assert [name for name in variables if name.startswith(("KVPOOL_", "PYTHONPATH"))] == []
    assert python_in(space, "a", "logs", "import os; print(os.path.exists('/kvpool'))") == "False"
    ours, theirs = (each["spec"]["containers"][1] for each in (pod, unlabelled))
    for container in (ours, theirs):
        [account] = container["volumeMounts"]
        del account["name"]  # Kubernetes makes one up for each pod
    assert ours == theirs


def test_an_engine_has_the_path_that_its_image_gives_it_after_kvpools_folder(space):
    idle = {"name": "engine", "image": os.environ["KVPOOL_TEST_VLLM_IMAGE"], "command": ["sleep", "600"]}
    space.create(light.pool(), light.pod("labelled", idle), light.pod("plain", idle) | {"metadata": {"name": "plain"}})
    until(lambda: all(is_ready(space.get("pods", name)) for name in ("labelled", "plain")))

    labelled, plain = (
        json.loads(python_in(space, name, "engine", "import json, sys; print(json.dumps(sys.path[1:]))"))
        for name in ("labelled", "plain")
    )

    assert labelled == ["/kvpool/python", *plain]


def test_istios_webhook_finds_nixls_ports_excluded_and_linkerds_namespace_is_heeded(http, space):
    excluded = "traffic.sidecar.istio.io/excludeInboundPorts"
    # In the place of Istio's. It cannot be called, so it refuses each pod that reaches it without the annotation.
    stand_in = {
        "name": "stand-in.kvpool.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        "matchConditions": [
            {
                "name": "not-excluded",
                "expression": f"!has(object.metadata.annotations) || !('{excluded}' in object.metadata.annotations)",
            }
        ],
        "clientConfig": {"service": {"name": "absent", "namespace": space.name}},
    }
    space.create(light.pool(sidecar={"port": 9000}))
    space.kubectl("annotate", "namespace", space.name, "config.linkerd.io/skip-outbound-ports=443")
    name = f"istio-sidecar-injector-{space.name}"
    checked(http.post(WEBHOOKS, json={"metadata": {"name": name}, "webhooks": [stand_in]}))
    try:
        until(lambda: "stand-in" in space.post(light.pod("a") | {"metadata": {"name": "a"}}, dryRun="All").text)
        annotations = checked(space.post(light.pod("a"), dryRun="All"))["metadata"]["annotations"]
    finally:
        http.delete(f"{WEBHOOKS}/{name}")

    nixl = "9002,9003,9004,9005,9006,9007,9008,9009"
    assert (annotations[excluded], annotations["config.linkerd.io/skip-outbound-ports"]) == (nixl, f"443,{nixl}")


def test_a_restricted_pod_without_an_fs_group_has_hugepages_through_each_kind_of_restart(new_space):
    space = new_space(**RESTRICTED)
    space.create(light.pool(hugePageSize="2Mi"))
    for name in "ab":
        pod = space.create(light.pod(name, engine(securityContext=LOCKED), securityContext=NON_ROOT))
        assert pod["spec"]["securityContext"] == NON_ROOT
    expect_sharing(space, "a", "b", "shared")
    assert python_in(space, "a", "engine", PAGE_SIZES) == "2048"

    save(space, "a", "only here")
    python_in(space, "a", "kvpool", KILL_DAEMON)
    expect_hit(space, "a", "only here")
    assert sidecar_restarts(space, "a") == 0

    # The pod may have 16Mi of hugepages, and its engine still maps that much when the next container wants them.
    space.kubectl("exec", "a", "-c", "kvpool", "--", "sh", "-c", "kill 1")
    until(lambda: sidecar_restarts(space, "a") == 1)
    expect_hit(space, "a", "shared")
    expect_sharing(space, "a", "b", "afterwards")
    assert python_in(space, "a", "engine", PAGE_SIZES) == "2048"


def test_with_an_fs_group_of_the_pods_own_the_blocks_outlive_the_sidecars_container(space):
    space.create(light.pool(hugePageSize="2Mi"), light.pod("a", securityContext={"fsGroup": 3000}))
    save(space, "a", "prompt")

    space.kubectl("exec", "a", "-c", "kvpool", "--", "sh", "-c", "kill 1")

    until(lambda: sidecar_restarts(space, "a") == 1)
    expect_hit(space, "a", "prompt")
    assert python_in(space, "a", "engine", PAGE_SIZES) == "2048"


def test_the_operator_the_metaserver_and_the_sidecar_listen_on_both_families(http, space):
    space.create(light.pool(), light.pod("a"))
    space.wait_sharing("a")
    connect = "import socket; print(len([socket.create_connection((h, p)) for h in ('::1', '127.0.0.1') for p in {}]))"

    assert python_in(space, "a", "kvpool", connect.format([7470, 7471])) == "4"
    assert python_in(space, "deployment/chat-metaserver", "metaserver", connect.format([7470, 7471])) == "4"
    system = Namespace(http, release.SYSTEM)
    assert python_in(system, "deployment/kvpool-operator", "operator", connect.format([9443])) == "2"
