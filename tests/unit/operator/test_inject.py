"""One test for each shape of pod that vLLM is known to run in."""

import copy
import subprocess
from pathlib import Path

import jsonpatch
import msgspec
import pytest
import yaml

from kvpool_operator.injection.inject import injected
from kvpool_operator.injection.pod_settings import CannotJoin
from kvpool_operator.kube.models import PodSpec, amount
from tests.unit.operator.builders import IMAGE, ROOT, engine, manifest, pool

MIB = 1 << 20
NATIVE_SIDECAR = {"name": "routing-proxy", "restartPolicy": "Always", "ports": [{"name": "admin", "containerPort": 80}]}
GUARANTEED = {"requests": {"cpu": "8000m", "memory": "16Gi"}, "limits": {"cpu": 8, "memory": "16Gi"}}


def inject(pod=None, **spec):
    return injected(pod or manifest(), pool(**spec), IMAGE)["spec"]


def env(container):
    return {variable["name"]: variable.get("value") for variable in container.get("env", [])}


def engine_env(*variables, **fields):
    return inject(manifest(engine(env=list(variables), **fields)))["containers"][0]


def sidecar(spec):
    return spec["initContainers"][-1]


def test_a_plain_pod_gains_these_things_and_no_others():
    before = manifest()
    untouched = copy.deepcopy(before)

    changes = jsonpatch.make_patch(before, injected(before, pool(), IMAGE))

    assert before == untouched
    assert {(change["op"], change["path"]) for change in changes} == {
        ("add", "/metadata/annotations"),
        ("add", "/spec/initContainers"),
        ("add", "/spec/volumes"),
        ("add", "/spec/containers/0/env"),
        ("add", "/spec/containers/0/volumeMounts"),
    }
    assert env(inject()["containers"][0]) == {
        "PYTHONPATH": "/kvpool/python",
        "KVPOOL_IMAGE_PATH_FILE": "/kvpool/python/image-path-0",
        "KVPOOL_SOCKET": "/kvpool/run/kvpool.sock",
        "KVPOOL_SIDECAR_USER": "any",
    }


def test_injecting_twice_changes_nothing():
    once = injected(manifest(), pool(), IMAGE)
    assert injected(once, pool(size="2Gi"), IMAGE) == once


def test_the_sidecar_is_native_and_cannot_make_the_pod_unready():
    container = sidecar(inject())
    assert (container["name"], container["restartPolicy"]) == ("kvpool", "Always")
    assert "--keep-trying" in container["args"]
    assert not [field for field in container if field.endswith("Probe")]


@pytest.mark.parametrize(
    ("grace", "wanted", "given"),
    [(None, None, 25), (600, None, 595), (600, 20, 20), (None, 100, 25), (600, 0, 0), (5, None, 0), (0, 20, 0)],
)
def test_a_hand_over_gets_what_the_pool_asks_for_within_the_pods_grace_period(grace, wanted, given):
    pod = manifest() if grace is None else manifest(terminationGracePeriodSeconds=grace)
    spec = inject(pod) if wanted is None else inject(pod, handOverSeconds=wanted)
    assert env(sidecar(spec))["KVPOOL_HAND_OVER_SECONDS"] == str(given)
    assert spec.get("terminationGracePeriodSeconds") == grace


def test_the_sidecars_hook_creates_the_leave_file_where_no_other_container_can(tmp_path):
    spec = inject()
    leave_file = Path(env(sidecar(spec))["KVPOOL_LEAVE_FILE"])
    mounts = [
        (container["name"], mount["mountPath"], mount["readOnly"])
        for container in spec["initContainers"] + spec["containers"]
        for mount in container["volumeMounts"]
        if mount["name"] == "kvpool-tmp"
    ]
    assert mounts == [("kvpool", str(leave_file.parent), False)]

    hook = sidecar(spec)["lifecycle"]["preStop"]["exec"]["command"]
    subprocess.run([word.replace(str(leave_file.parent), str(tmp_path)) for word in hook], check=True)

    assert list(tmp_path.iterdir()) == [tmp_path / leave_file.name]


@pytest.mark.parametrize("headless", [False, True], ids=["a port for each rank", "a headless worker"])
def test_the_data_parallel_examples_pod_gets_one_sidecar_for_all_its_ranks(headless):
    its_pool, workload = yaml.safe_load_all((ROOT / "examples/data-parallel.yaml").read_text())
    pod = workload["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    (before,) = pod["spec"]["containers"]
    pod["spec"]["initContainers"] = [NATIVE_SIDECAR]  # llm-d's, in a decode pod
    if headless:
        del before["ports"], before["readinessProbe"]

    spec = inject(pod, **its_pool["spec"])

    (after,) = spec["containers"]
    assert pod["metadata"]["labels"]["kvpool.io/pool"] == its_pool["metadata"]["name"]
    assert {field for field in after if after[field] != before.get(field)} == {"env", "volumeMounts"}
    assert f"--socket={env(after)['KVPOOL_SOCKET']}" in sidecar(spec)["args"]
    assert f"--size={256 << 30}" in sidecar(spec)["args"]
    assert spec["initContainers"][0] == NATIVE_SIDECAR


def test_a_shell_form_command_is_left_alone():
    shell = engine("main", command=["bash", "-c"], args=["exec vllm serve $MODEL $(EXTRA)"])
    after = inject(manifest(shell))["containers"][0]
    assert {field: after[field] for field in shell} == shell
    assert "KVPOOL_SOCKET" in env(after)


def test_the_engines_can_be_named():
    three = engine("dp0"), engine("dp1"), engine("lora")
    first, second, third = inject(manifest(*three, annotations={"containers": " dp0, dp1,\n"}))["containers"]
    assert env(first)["KVPOOL_SOCKET"] == env(second)["KVPOOL_SOCKET"]
    assert third == engine("lora")


def test_other_init_containers_keep_their_order_and_the_plugin_is_copied_by_an_ordinary_one():
    theirs = [NATIVE_SIDECAR, {"name": "download"}]
    *kept, installer, _, _ = inject(manifest(initContainers=theirs))["initContainers"]
    assert kept == theirs
    assert "restartPolicy" not in installer


@pytest.mark.parametrize(
    ("name", "theirs", "expected"),
    [
        ("PYTHONPATH", "/app:/lib", "/kvpool/python:/app:/lib"),
        ("PYTHONPATH", "", "/kvpool/python"),  # an empty entry would put the working folder on the path
        ("VLLM_PLUGINS", "lora_filesystem_resolver", "kvpool,lora_filesystem_resolver"),
        ("VLLM_PLUGINS", "", "kvpool"),
        ("VLLM_PLUGINS", "a,kvpool", "a,kvpool"),
        ("PYTHONHASHSEED", "123", "123"),
    ],
)
def test_an_existing_variable_keeps_its_value(name, theirs, expected):
    assert env(engine_env({"name": name, "value": theirs}))[name] == expected


def test_of_two_variables_with_one_name_the_one_that_counts_is_extended():
    twice = engine_env({"name": "PYTHONPATH", "value": "/a"}, {"name": "PYTHONPATH", "value": "/b"})
    assert env(twice)["PYTHONPATH"] == "/kvpool/python:/b"


def test_a_variable_from_a_config_map_is_extended_by_reference():
    source = {"configMapKeyRef": {"name": "c", "key": "k"}}
    assert engine_env({"name": "VLLM_PLUGINS", "valueFrom": source})["env"][:2] == [
        {"name": "KVPOOL_ORIGINAL_VLLM_PLUGINS", "valueFrom": source},
        {"name": "VLLM_PLUGINS", "value": "kvpool,$(KVPOOL_ORIGINAL_VLLM_PLUGINS)"},
    ]


def test_a_python_path_that_env_from_may_hold_is_kept_and_no_allowlist_is_created():
    variables = env(engine_env(envFrom=[{"configMapRef": {"name": "c"}}]))
    assert variables["PYTHONPATH"] == "/kvpool/python:$(PYTHONPATH)"
    assert "VLLM_PLUGINS" not in variables


def test_the_pools_settings_reach_the_engine_and_win_over_its_own():
    pod = manifest(engine(env=[{"name": "KVPOOL_SALT", "value": "old"}]), annotations={"role": " Decode "})
    spec = inject(pod, salt="v$(2)", decodeCheckpoints=2)
    assert [tuple(variable.values()) for variable in spec["containers"][0]["env"][4:]] == [
        ("KVPOOL_ROLE", "decode"),
        ("KVPOOL_SALT", "v$$(2)"),
        ("KVPOOL_DECODE_CHECKPOINTS", "2"),
    ]
    assert "--role=decode" in sidecar(spec)["args"]


def test_an_engine_that_claims_its_gpu_by_dra_keeps_its_resources_and_its_shared_memory():
    claims = {"claims": [{"name": "gpu"}]}
    shm = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}
    spec = inject(manifest(engine(resources=claims), volumes=[shm]))
    assert spec["containers"][0]["resources"] == claims
    assert spec["volumes"][0] == shm
    assert "kvpool-memory" not in [mount["name"] for mount in spec["containers"][0]["volumeMounts"]]


@pytest.mark.parametrize("size", ["16Mi", "1.5Gi", "64G", 1 << 40])
def test_ordinary_memory_is_charged_to_the_sidecar_with_room_for_its_index(size):
    resources = sidecar(inject(size=size))["resources"]
    index_and_page_tables = amount(size) / (64 << 10) * 64 + 2 * amount(size) / 512
    assert amount(resources["limits"]["memory"]) > amount(size) + index_and_page_tables + 300 * MIB
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    assert "cpu" not in resources["limits"]


@pytest.mark.parametrize("page", ["2Mi", "1Gi"])
def test_hugepages_are_not_requested_as_memory_too_but_fit_the_limit_of_a_node_that_counts_them(page):
    spec = inject(manifest(annotations={"size": "8Gi"}), hugePageSize=page)
    limits = sidecar(spec)["resources"]["limits"]
    assert limits[f"hugepages-{page}"] == "8192Mi"
    assert (sidecar(spec)["resources"]["requests"]["memory"], limits["memory"]) == ("448Mi", f"{448 + 8192}Mi")
    assert {"name": "kvpool-memory", "emptyDir": {"medium": f"HugePages-{page}"}} in spec["volumes"]
    assert f"--size={8 << 30}" in sidecar(spec)["args"]


@pytest.mark.parametrize(
    "pod",
    [
        manifest(),
        manifest(securityContext={"runAsNonRoot": True}),
        manifest(engine(securityContext={"runAsUser": 2000})),
    ],
)
def test_hugepages_bring_neither_an_fs_group_nor_a_root_container(pod):
    spec = inject(pod, hugePageSize="2Mi")
    assert spec.get("securityContext") == pod["spec"].get("securityContext")
    assert all(each["securityContext"]["runAsNonRoot"] for each in spec["initContainers"])


def test_an_existing_security_context_is_kept():
    theirs = {"runAsUser": 0, "fsGroup": 0}
    spec = inject(manifest(securityContext=theirs), hugePageSize="2Mi")
    assert spec["securityContext"] == theirs
    assert [each["securityContext"]["runAsUser"] for each in spec["initContainers"]] == [65532] * 3


@pytest.mark.parametrize("resources", [{}, {"limits": {"cpu": "2"}}, {"requests": {"memory": "1Gi", "cpu": "3"}}])
def test_a_guaranteed_pod_stays_guaranteed(resources):
    for container in inject(manifest(engine(resources=GUARANTEED)), sidecar={"resources": resources})["initContainers"]:
        assert container["resources"]["requests"] == container["resources"]["limits"]
        assert container["resources"]["limits"].keys() == {"cpu", "memory"}


@pytest.mark.parametrize(
    ("theirs", "name", "expected"),
    [
        ({"limits": {"memory": "1300Mi"}}, "memory", ("1300Mi", "1300Mi")),
        ({"requests": {"memory": "9Gi"}}, "memory", ("9Gi", "9Gi")),
        ({"limits": {"cpu": "50m"}}, "cpu", ("50m", "50m")),
        ({"limits": {"cpu": 4}}, "cpu", ("100m", 4)),
        ({"requests": {"rdma/hca": 1}}, "rdma/hca", (1, 1)),
    ],
)
def test_half_an_override_still_gives_a_valid_container(theirs, name, expected):
    resources = sidecar(inject(sidecar={"resources": theirs}))["resources"]
    assert (resources["requests"][name], resources["limits"][name]) == expected


def test_a_pod_with_a_budget_of_its_own_gets_a_larger_one():
    spec = inject(manifest(resources={"requests": {"cpu": "2"}, "limits": {"memory": "16Gi"}}))
    assert amount(spec["resources"]["requests"]["cpu"]) == 2.1
    assert amount(spec["resources"]["limits"]["memory"]) == (16 << 30) + (1024 + 392) * MIB


def test_a_pods_own_limit_stays_above_the_sidecars():
    spec = inject(manifest(resources={"limits": {"cpu": "2"}}), sidecar={"resources": {"limits": {"cpu": 4}}})
    assert amount(spec["resources"]["limits"]["cpu"]) == 6


def test_a_guaranteed_pod_gains_no_whole_cpu_for_a_cpu_manager_to_pin():
    assert amount(sidecar(inject(manifest(engine(resources=GUARANTEED))))["resources"]["limits"]["cpu"]) % 1


def test_our_volumes_do_not_keep_the_autoscaler_from_removing_a_node():
    name, pod = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes", manifest()
    pod["metadata"]["annotations"] = {name: "cache"}
    listed = injected(pod, pool(), IMAGE)["metadata"]["annotations"][name]
    assert listed == "cache,kvpool-python,kvpool-run,kvpool-tmp,kvpool-memory,kvpool-shell"


def test_an_allowlist_that_may_be_unset_is_left_alone():
    theirs = {"name": "VLLM_PLUGINS", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "k", "optional": True}}}
    assert [each for each in engine_env(theirs)["env"] if "VLLM_PLUGINS" in each["name"]] == [theirs]


def test_on_the_hosts_network_no_host_port_is_claimed_and_the_metaserver_is_found_without_dns():
    pod = injected(manifest(hostNetwork=True), pool(sidecar={"port": 9000}), IMAGE, "10.96.0.7")
    container = sidecar(pod["spec"])
    assert container["ports"] == []
    assert {"--admin=0.0.0.0:9000", "--listen=0.0.0.0:9001"} <= set(container["args"])
    assert "--metaserver=10.96.0.7:7471,chat-metaserver.llm.svc:7471" in container["args"]
    assert env(container)["UCX_TCP_PORT_RANGE"] == "9002-9009"


def test_an_ipv6_address_of_the_metaserver_is_written_in_brackets():
    container = sidecar(injected(manifest(hostNetwork=True), pool(), IMAGE, "fd00::7")["spec"])
    assert "--metaserver=[fd00::7]:7471,chat-metaserver.llm.svc:7471" in container["args"]


def test_the_sidecar_is_given_no_flag_that_the_first_release_lacks():
    released = {"size", "pool-dir", "socket", "admin", "listen", "token-file", "metaserver", "role", "keep-trying"}
    container = sidecar(inject(manifest(annotations={"role": "mixed"}), hugePageSize="2Mi"))
    assert {flag.partition("=")[0].removeprefix("--") for flag in container["args"][1:]} <= released
    assert env(container)["KVPOOL_DUAL_STACK"] == env(container)["KVPOOL_OPEN_SOCKET"] == "true"


@pytest.mark.parametrize(
    ("spec", "lacks"),
    [
        ({}, False),
        ({"hostNetwork": True}, True),
        ({"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}, False),
        ({"dnsPolicy": "Default"}, True),
    ],
)
def test_which_pods_lack_cluster_dns(spec, lacks):
    assert msgspec.convert(spec, PodSpec).lacks_cluster_dns == lacks


def test_a_private_registry_adds_its_secrets_after_the_pods_own():
    private = {"image": "private.example/kvpool:2", "imagePullSecrets": [{"name": "ours"}, {"name": "both"}]}
    spec = inject(manifest(imagePullSecrets=[{"name": "both"}]), sidecar=private)
    assert spec["imagePullSecrets"] == [{"name": "both"}, {"name": "ours"}]
    assert spec["initContainers"][0]["image"] == sidecar(spec)["image"] == "private.example/kvpool:2"


def test_rdma_settings_are_laid_over_ours():
    theirs = {
        "env": [{"name": "UCX_TCP_PORT_RANGE", "value": "1-2"}],
        "securityContext": {"runAsUser": 0, "privileged": True, "capabilities": {"add": ["IPC_LOCK"]}},
    }
    container = sidecar(inject(sidecar=theirs))
    assert [each for each in container["env"] if each["name"] == "UCX_TCP_PORT_RANGE"] == theirs["env"]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert container["securityContext"]["runAsNonRoot"] is False
    assert "allowPrivilegeEscalation" not in container["securityContext"]


@pytest.mark.parametrize(
    ("pod", "message"),
    [
        (manifest(annotations={"containers": "vlm"}), "'vlm'.*Choose from: vllm"),
        (manifest(annotations={"Size": "2Gi"}), "no annotation kvpool.io/Size. Write kvpool.io/size,"),
        (manifest(annotations={"container": "vllm"}), "no annotation kvpool.io/container. Write kvpool.io/containers,"),
        (manifest(annotations={"pool": "other"}), "annotation kvpool.io/pool has no effect"),
        (manifest() | {"metadata": {"labels": {"kvpool.io/size": "1Gi"}}}, "as the annotation kvpool.io/size"),
        (manifest(annotations={"role": "both"}), "'both'.*prefill, decode, mixed"),
        *[(manifest(annotations={"size": size}), "such as 64Gi") for size in ("64GB", "64m", "NaN", "1e999", "-1Gi")],
        (manifest(annotations={"size": "1G"}), "multiple of the pool's hugePageSize"),
        (manifest(engine(ports=[{"containerPort": 7479}])), "port 7479.*spec.sidecar.port"),
        (
            manifest(
                engine(resources={"limits": {"hugepages-1Gi": "2Gi"}}),
                volumes=[{"name": "pages", "emptyDir": {"medium": "HugePages"}}],
            ),
            "Volume pages.*HugePages-SIZE",
        ),
        (manifest(engine("kvpool-path-0")), "named kvpool-path-0. Rename"),
        (manifest(engine("kvpool")), "named kvpool. Rename"),
        (manifest(volumes=[{"name": "kvpool-run"}]), "named kvpool-run. Rename"),
        (manifest(engine(volumeMounts=[{"mountPath": "/kvpool"}])), "under /kvpool. Move"),
    ],
)
def test_a_pod_that_cannot_join_is_told_the_cause_and_the_cure(pod, message):
    with pytest.raises(CannotJoin, match=message):
        inject(pod, hugePageSize="2Mi")


def test_a_guaranteed_pod_does_not_reserve_its_hugepages_twice():
    resources = sidecar(inject(manifest(engine(resources=GUARANTEED)), hugePageSize="2Mi"))["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"] == "392Mi"


def test_keys_that_a_tool_has_copied_to_both_places_do_no_harm():
    pod = manifest(annotations={"pool": "chat", "role": "decode"})
    pod["metadata"]["labels"] = dict(pod["metadata"]["annotations"])
    assert "--role=decode" in sidecar(inject(pod))["args"]


def test_a_size_that_the_pools_memory_limit_cannot_hold_is_refused_unless_it_is_in_hugepages():
    pod, limited = manifest(annotations={"size": "64Gi"}), {"resources": {"limits": {"memory": "2Gi"}}}
    with pytest.raises(CannotJoin, match=r"needs over 65696Mi .* limits it to 2Gi. Remove that limit"):
        inject(pod, sidecar=limited)
    assert sidecar(inject(pod, sidecar=limited, hugePageSize="2Mi"))["resources"]["limits"]["memory"] == "2Gi"


def test_a_salt_may_be_a_number():
    assert injected(manifest(), pool(salt=2), IMAGE) == injected(manifest(), pool(salt="2"), IMAGE)
    assert env(inject(salt=0)["containers"][0])["KVPOOL_SALT"] == "0"
