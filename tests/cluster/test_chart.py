import pytest
import yaml

from harness.cluster import light
from harness.cluster.kube import Namespace, checked, run
from harness.cluster.release import CHART, ROOT, SYSTEM, image_flags

ACCOUNT = f"--as=system:serviceaccount:{SYSTEM}:kvpool-operator"
ONE_GI = {"resources": {"limits": {"memory": "1Gi"}}}
POD_NAME = {"fieldRef": {"fieldPath": "metadata.name"}}
EMPTY_DIR = {"emptyDir": {}}
BAD_VOLUMES = [
    ({}, "exactly one source"),
    (EMPTY_DIR | {"hostPath": {"path": "/mnt"}}, "exactly one source"),
    ({"emptydir": {}}, "such as emptyDir"),
    ({"configMap": {"name": "a"}}, "can write to"),
    ({"persistentVolumeClaim": {"claimName": "a", "readOnly": True}}, "remove readOnly"),
    ({"persistentVolumeClaim": {}}, "claimName"),
    ({"hostPath": {"path": "mnt"}}, "starting with /"),
    ({"emptyDir": {"medium": "Memory"}}, "remove medium"),
    ({"emptyDir": {"sizeLimit": "63Mi"}}, "would evict the pod"),
    ({"emptyDir": {"sizeLimit": "2TB"}}, "like 500Gi"),
    ({"ephemeral": {"volumeClaimTemplate": light.claim_template("63Mi")}}, "raise its request"),
    ({"ephemeral": {"volumeClaimTemplate": light.claim_template("1Gi", volumeMode="Block")}}, "needs a file system"),
]


def template(*flags, check=True):
    return run("helm", "template", "kvpool", CHART, "-n", SYSTEM, "--kube-version=1.30.0", *flags, check=check)


def rendered(*flags):
    return {each["kind"]: each for each in yaml.safe_load_all(template(*image_flags(), *flags).stdout) if each}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "--set image.repository"),
        (("--set", "image.repository=kvpool:1"), "to image.tag"),
        ((*image_flags()[:2], "--set-json", "image.tag=1.0"), "Put it in quotes"),
        ((*image_flags(), "--set", "image.pullPolicy=Sometimes"), "pullPolicy"),
        ((*image_flags(), "--set", "certmanager.enabled=true"), "certmanager"),
    ],
)
def test_bad_values_are_refused(flags, words):
    assert words in template(*flags, check=False).stderr


def test_values_reach_the_operators_pod(tmp_path):
    pod = {"nodeSelector": {"a": "b"}, "tolerations": [{"operator": "Exists"}], "imagePullSecrets": [{"name": "s"}]}
    image = {"repository": "registry.example:5000/kvpool", "tag": 20260101, "pullPolicy": "Never"}
    (tmp_path / "values").write_text(yaml.dump(pod | {"image": image, "resources": {"limits": {"memory": "1Gi"}}}))

    manifests = yaml.safe_load_all(template("-f", str(tmp_path / "values")).stdout)

    [spec] = [each["spec"]["template"]["spec"] for each in manifests if each and each["kind"] == "Deployment"]
    [container] = spec["containers"]
    assert {name: spec[name] for name in pod} == pod
    assert container["resources"]["limits"] == {"memory": "1Gi"}
    assert {"--image=registry.example:5000/kvpool:20260101", "--image-pull-policy=Never"} <= set(container["args"])


def test_with_cert_manager_the_chart_renders_the_same_twice_and_holds_no_key():
    objects = rendered("--set", "certManager.enabled=true")
    assert objects == rendered("--set", "certManager.enabled=true")
    assert "Secret" not in objects
    certificate, webhook = objects["Certificate"], objects["MutatingWebhookConfiguration"]
    [volume] = objects["Deployment"]["spec"]["template"]["spec"]["volumes"]
    assert volume["secret"]["secretName"] == certificate["spec"]["secretName"]
    assert certificate["spec"]["dnsNames"] == [f"{objects['Service']['metadata']['name']}.{SYSTEM}.svc"]
    source = webhook["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
    assert source == f"{SYSTEM}/{certificate['metadata']['name']}"


def test_against_a_cluster_the_chart_renders_the_same_twice(http):
    assert rendered("--dry-run=server") == rendered("--dry-run=server")


def test_the_operator_cannot_read_secrets_or_touch_pods(http):
    def may(verb, resource):
        return run("kubectl", "auth", "can-i", "-A", verb, resource, ACCOUNT, check=False).stdout.strip() == "yes"

    assert may("create", "secrets")
    assert not any(may(verb, "secrets") for verb in ("get", "list", "watch", "patch"))
    assert not any(may(verb, "pods") for verb in ("create", "patch", "delete"))


def test_the_image_is_not_root_and_has_no_torch(http):
    check = "import importlib.util, os; print(os.getuid(), importlib.util.find_spec('torch'))"
    answer = Namespace(http, SYSTEM).kubectl("exec", "deployment/kvpool-operator", "--", "python", "-c", check)
    assert answer.stdout.split() == ["65532", "None"]


def test_the_image_has_nixls_open_driver_for_mlx5_and_none_of_its_proprietary_ones(system):
    found = system.kubectl("exec", "deployment/kvpool-operator", "--", "find", "/usr", "-name", "libuct_ib_mlx5*.so*")
    assert [path.rpartition("/")[2] for path in found.stdout.split()] == ["libuct_ib_mlx5.so.0.0.0"]


@pytest.mark.parametrize(
    "example",
    [("-f", "chat.yaml"), ("-f", "disk.yaml"), ("-f", "rdma.yaml"), ("-f", "router.yaml"), ("-k", "prefill-decode")],
)
def test_the_api_server_accepts_the_example(http, example):
    applied = run("kubectl", "apply", "-n", SYSTEM, "--dry-run=server", example[0], str(ROOT / "examples" / example[1]))
    assert "kvpool.kvpool.io/" in applied.stdout
    assert not applied.stderr


def test_the_api_server_accepts_the_data_parallel_examples_pool_and_pods(http, tmp_path):
    """This cluster has no LeaderWorkerSet controller."""
    pool, workload = yaml.safe_load_all((ROOT / "examples/data-parallel.yaml").read_text())
    pods = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": workload["metadata"]}
    pods["template"] = workload["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    (tmp_path / "example.yaml").write_text(yaml.safe_dump_all([pool, pods]))

    applied = run("kubectl", "apply", "-n", SYSTEM, "--dry-run=server", "-f", str(tmp_path / "example.yaml"))

    assert "podtemplate/wide-ep" in applied.stdout
    assert not applied.stderr


@pytest.mark.parametrize(
    ("spec", "field", "cure"),
    [
        ({"size": None}, "spec.size", "such as 64Gi"),
        *[({"size": size}, "spec.size", "like 512Mi or 64Gi") for size in ("64GB", "64 Gi", "64m", "-1Gi", "1Ei", 64)],
        ({"size": "1G", "hugePageSize": "2Mi"}, "spec.size", "multiple of hugePageSize"),
        ({"size": "1.5Gi", "hugePageSize": "1Gi"}, "spec.size", "multiple of hugePageSize"),
        ({"hugePageSize": "2M"}, "spec.hugePageSize", '"2Mi", "1Gi"'),
        ({"reclaim": {"policy": "LRU"}}, "spec.reclaim.policy", '"two-class", "lru", "keeper"'),
        ({"reclaim": {"ownerThreshold": 1}}, "spec.reclaim.ownerThreshold", "from 2"),
        ({"decodeCheckpoints": -1}, "spec.decodeCheckpoints", "write 2"),
        ({"handOverSeconds": -1}, "spec.handOverSeconds", "write 0 to turn it off"),
        ({"handOverSeconds": "20s"}, "spec.handOverSeconds", "must be of type integer"),
        ({"disk": {"volume": EMPTY_DIR}}, "spec.disk.size", "such as 2Ti"),
        *[({"disk": light.disk(EMPTY_DIR, size)}, "spec.disk.size", "like 500Gi") for size in ("2TB", "1Mi", 500)],
        ({"disk": {"size": "1Ti"}}, "spec.disk.volume", "such as emptyDir: {}"),
        *[({"disk": light.disk(volume)}, "spec.disk.volume", cure) for volume, cure in BAD_VOLUMES],
        *[
            ({"disk": light.disk(EMPTY_DIR, writeRate=rate)}, "spec.disk.writeRate", "like 200Mi")
            for rate in ("200Mi/s", "200m", 0)
        ],
        ({"salt": "a\n"}, "spec.salt", "remove line breaks"),
        ({"sidecar": {"port": 65530}}, "spec.sidecar.port", "leave it out"),
        ({"sidecar": {"image": "kvpool "}}, "spec.sidecar.image", "no spaces"),
        ({"sidecar": {"resources": {"limits": {"memory": "4GB"}}}}, "spec.sidecar.resources.limits", "like 500m"),
        ({"sidecar": {"resources": {"limits": {"mem": "4Gi"}}}}, "spec.sidecar.resources.limits", "write cpu, memory"),
        ({"sidecar": {"resources": {"limits": {"cpu": -0.5}}}}, "spec.sidecar.resources.limits", "like 500m"),
        ({"size": "64Gi", "sidecar": ONE_GI}, "spec.sidecar.resources.limits", "leave it out"),
        ({"metaserver": {"labels": {"kvpool.io/pool": "chat"}}}, "spec.metaserver.labels", "remove those"),
        (
            {"sidecar": {"env": [{"name": "A", "value": "", "valueFrom": POD_NAME}]}},
            "spec.sidecar.env[0]",
            "remove one",
        ),
        (
            {"sidecar": {"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s"}}}]}},
            "spec.sidecar.env[0].valueFrom.secretKeyRef.key",
            "Required",
        ),
        (
            {"sidecar": {"securityContext": {"seccompProfile": "RuntimeDefault"}}},
            "spec.sidecar.securityContext.seccompProfile",
            "must be of type object",
        ),
        (
            {"sidecar": {"securityContext": {"privileged": True, "allowPrivilegeEscalation": False}}},
            "spec.sidecar.securityContext",
            "remove one",
        ),
        (
            {"metaserver": {"resources": {"requests": {"cpu": 2}, "limits": {"cpu": "500m"}}}},
            "spec.metaserver.resources",
            "raise the limit",
        ),
    ],
)
def test_an_invalid_pool_is_refused_with_the_field_and_the_cure(http, spec, field, cure):
    causes = Namespace(http, SYSTEM).post(light.pool(**spec), dryRun="All").json()["details"]["causes"]
    assert any(cause.get("field", "").startswith(field) and cure in cause["message"] for cause in causes), causes


@pytest.mark.parametrize("name", ["7b", "llama-3.1", "x" * 53])
def test_a_name_that_no_service_could_have_is_refused(http, name):
    assert "start it with a letter" in Namespace(http, SYSTEM).post(light.pool(name), dryRun="All").text


@pytest.mark.parametrize("size", ["1.5Gi", "16Ti", 1 << 30])
def test_a_size_may_be_written_in_any_of_kubernetes_ways(http, size):
    manifest = light.pool() | {"spec": {"size": size, "hugePageSize": "2Mi"}}
    spec = Namespace(http, SYSTEM).post(manifest, dryRun="All").json()["spec"]
    assert (spec["reclaim"], spec["decodeCheckpoints"]) == ({"policy": "two-class", "ownerThreshold": 3}, 0)


def test_numbers_may_be_written_as_in_any_manifest(system):
    half = {"resources": {"requests": {"cpu": 0.25}, "limits": {"cpu": 0.5}}}
    manifest = light.pool(salt=2, sidecar=half, metaserver=half)

    for how in ("--server-side=true", "--server-side=false"):
        applied = system.kubectl("apply", how, "--dry-run=server", "-o=json", "-f=-", stdin=yaml.dump(manifest))
        spec = yaml.safe_load(applied.stdout)["spec"]
        assert (spec["salt"], spec["sidecar"]["resources"]["limits"]) == (2, {"cpu": "0.5"})
    assert "Put it in quotes" in system.post(light.pool(salt=1.1), dryRun="All").json()["message"]


def test_a_memory_limit_need_not_hold_a_pool_of_hugepages(system):
    checked(system.post(light.pool(size="64Gi", hugePageSize="2Mi", sidecar=ONE_GI), dryRun="All"))


@pytest.mark.parametrize(
    ("outer", "template", "words"),
    [
        ({}, {"annotations": {"kvpool.io/pool": "chat"}}, "among the pod's labels"),
        ({}, {"labels": {"kvpool.io/Pool": "chat"}}, "in lower case"),
        ({"kvpool.io/pool": "chat"}, {}, "Move the label"),
        ({}, {"labels": {"kvpool.io/pool": "chat"}, "annotations": {"kvpool.io/Size": "1Gi"}}, "kvpool.io/size"),
        (
            {"kvpool.io/pool": "chat"},
            {"labels": {"kvpool.io/pool": "chat"}, "annotations": {"kvpool.io/size": "1Gi"}},
            "",
        ),
        ({}, {}, ""),
    ],
)
def test_a_workload_with_a_misplaced_key_gets_a_warning_as_it_is_applied(system, outer, template, words):
    workload, ours = light.deployment("chat"), {"app": "chat"}
    workload["metadata"]["labels"] = outer
    workload["spec"]["selector"]["matchLabels"] = ours
    workload["spec"]["template"]["metadata"] = template | {"labels": ours | template.get("labels", {})}

    warning = system.kubectl("create", "--dry-run=server", "-f=-", stdin=yaml.dump(workload)).stderr

    assert (words in warning, warning.count("Warning")) == (True, bool(words)), warning


def test_a_pod_with_the_label_as_an_annotation_gets_a_warning(system):
    pod = light.pod("a") | {"metadata": {"name": "a", "annotations": {"kvpool.io/pool": "chat"}}}
    assert "among the pod's labels" in system.post(pod, dryRun="All").headers["Warning"]
