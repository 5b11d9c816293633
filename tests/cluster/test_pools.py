"""What a KVPool owns, and the effect of each of its fields and of each annotation."""

import threading

from harness.cluster import light
from harness.cluster.kube import is_ready, until
from harness.cluster.light import BLOCKS, call, engine, expect_hit, expect_sharing, save
from harness.cluster.release import IMAGE, operator_metrics

METASERVER = "app.kubernetes.io/name=kvpool-metaserver"


def classes(space, pod):
    return {name: each["blocks"] for name, each in space.sidecar(pod, "/v1/classes")["classes"].items()}


def in_sidecar(space, pod, *command):
    return space.kubectl("exec", pod, "-c", "kvpool", "--", *command).stdout.strip()


def test_drift_is_repaired_and_a_lost_token_is_replaced(space):
    space.create(light.pool(), light.pod("a"), light.pod("b"))
    expect_sharing(space, "a", "b", "before")
    token = space.get("secrets", "chat-kvpool-token")["data"]

    space.delete("secrets", "chat-kvpool-token")
    space.delete("services", "chat-metaserver")
    space.patch("deployments", "chat-metaserver", {"spec": {"replicas": 0}})

    until(lambda: space.get("deployments", "chat-metaserver")["spec"]["replicas"] == 1)
    assert until(lambda: space.get("secrets", "chat-kvpool-token"))["data"] != token
    expect_sharing(space, "a", "b", "after")


def test_a_quota_on_secrets_that_the_token_fills_does_not_break_the_pool(space):
    space.create({"kind": "ResourceQuota", "metadata": {"name": "quota"}, "spec": {"hard": {"secrets": "0"}}})
    until(lambda: space.get("resourcequotas", "quota")["status"].get("used"))
    space.create(light.pool())
    assert "exceeded quota" in space.wait_for("ApplyFailed", kind="Ready")["message"]

    space.patch("resourcequotas", "quota", {"spec": {"hard": {"secrets": "1"}}})
    space.patch("kvpools", "chat", {"spec": {"reclaim": {"policy": "lru"}}})
    space.wait_for("Serving", kind="Ready")


def test_an_object_of_the_users_with_the_same_name_is_left_alone(space):
    theirs = {"kind": "Service", "metadata": {"name": "chat-metaserver"}, "spec": {"ports": [{"port": 80}]}}
    theirs = space.create(theirs)
    space.create(light.pool())
    assert "is not kvpool's" in space.wait_for("ApplyFailed", kind="Ready")["message"]
    assert space.get("services", "chat-metaserver") == theirs


def test_the_metaserver_is_placed_and_sized_as_the_spec_says(space):
    toleration = {"key": "spot", "operator": "Exists"}
    apart = {"weight": 1, "podAffinityTerm": {"topologyKey": "zone"}}
    placed = {
        "nodeSelector": {"kvpool-test": "x"},
        "tolerations": [toleration],
        "resources": {"limits": {"memory": "1Gi"}},
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "priorityClassName": "system-cluster-critical",
        "labels": {"team": "a"},
        "annotations": {"note": "b"},
    }
    space.create(light.pool(metaserver=placed, sidecar={"imagePullSecrets": [{"name": "registry"}]}))

    [pod] = until(lambda: [each for each in space.all("pods", METASERVER) if each["status"].get("conditions")])
    assert "selector" in pod["status"]["conditions"][0]["message"]
    assert toleration in pod["spec"]["tolerations"]
    assert (pod["spec"]["affinity"], pod["spec"]["priorityClassName"]) == (
        placed["affinity"],
        placed["priorityClassName"],
    )
    assert (pod["metadata"]["labels"]["team"], pod["metadata"]["annotations"]) == ("a", {"note": "b"})
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    assert space.wait_for("MetaserverStarting", kind="Ready")["status"] == "False"

    space.patch("kvpools", "chat", {"spec": {"metaserver": {"nodeSelector": None}}})
    space.wait_for("Serving", kind="Ready")
    assert "kvpool.io/pool=chat" in space.wait_for("NoPods")["message"]


def test_reclaim_settings_apply_to_running_pods_and_lose_no_block(space):
    space.create(light.pool(reclaim={"ownerThreshold": 2}), light.pod("a"), light.pod("b"))
    space.wait_sharing("a", "b")
    save(space, "a", "twice")
    until(lambda: space.listed() == BLOCKS)
    save(space, "b", "twice")
    until(lambda: classes(space, "b") == {"retained": 0, "reclaimable": BLOCKS})  # by default, not before a third

    for policy in ("keeper", "lru"):
        save(space, "a", policy)
        held = {pod: sum(classes(space, pod).values()) for pod in "ab"}
        space.patch("kvpools", "chat", {"spec": {"reclaim": {"policy": policy}}})
        until(lambda want=policy: {space.sidecar(pod, "/v1/classes")["policy"] for pod in "ab"} == {want})
        assert {pod: sum(classes(space, pod).values()) for pod in "ab"} == held
        expect_hit(space, "b", policy)
    expect_hit(space, "a", "twice")
    space.wait_for("AllPodsSharing")
    assert not space.faults()


def test_status_follows_the_pool_and_is_not_written_while_nothing_changes(space):
    space.create(light.pool(), light.pod("a"), light.pod("b"))
    space.wait_sharing("a", "b")
    expect_sharing(space, "a", "b", "prompt")
    assert call(space, "a", "/load", "never saved", BLOCKS) == 0
    misses = space.sidecar("b", "/v1/stats")["misses"] + BLOCKS
    metaserver = "services/chat-metaserver:kvpool-admin"
    sizing = until(lambda: (found := space.ask(metaserver, "/v1/sizing"))["blocks"] == BLOCKS + misses and found)
    assert "hit rate" in sizing["summary"]
    expected = {
        "sizing": sizing["summary"],
        "observedGeneration": 1,
        "members": 2,
        "blocks": {"retained": BLOCKS, "reclaimable": BLOCKS},
        "hitRate": round(BLOCKS / (BLOCKS + misses), 2),
        "redundancy": 2,
    }
    space.wait_for("AllPodsSharing")
    until(lambda: expected.items() <= space.status().items())

    since = space.get("kvpools", "chat")["metadata"]["resourceVersion"]
    watch = {"watch": "true", "resourceVersion": since, "timeoutSeconds": 7}
    assert space.http.get(space.path("kvpools"), params=watch).text == ""


def test_the_sidecars_fields_and_the_annotations_take_effect(space):
    sidecar = {
        "image": IMAGE,
        "imagePullSecrets": [{"name": "registry"}],
        "port": 9100,
        "env": [{"name": "GREETING", "value": "hello"}],
        "securityContext": {"runAsUser": 4321},
        "resources": {"requests": {"cpu": "20m"}},
    }
    annotated = {"size": "64Mi", "role": "decode", "containers": "engine"}
    space.create(light.pool(size="32Mi", salt="é $(PORT) $$", decodeCheckpoints=2, sidecar=sidecar), light.pod("plain"))
    pod = space.create(light.pod("annotated", engine(), engine("other", port=8001), annotations=annotated))
    space.wait_sharing("plain", "annotated")
    expect_sharing(space, "plain", "annotated", "prompt")

    pools = {name: space.sidecar(name, "/v1/classes", port=9100) for name in ("plain", "annotated")}
    assert [-(-each["capacityBlocks"] * each["blockBytes"] >> 20) for each in pools.values()] == [32, 64]
    assert {name: each["role"] for name, each in space.members().items()} == {"plain": "mixed", "annotated": "decode"}
    variables = call(space, "annotated", "/env")
    assert (variables["KVPOOL_SALT"], variables["KVPOOL_DECODE_CHECKPOINTS"]) == ("é $(PORT) $$", "2")
    assert variables["KVPOOL_ROLE"] == "decode"
    assert "KVPOOL_SOCKET" not in until(lambda: call(space, "annotated", "/env", port=8001))
    assert in_sidecar(space, "plain", "sh", "-c", "echo $GREETING $(id -u)") == "hello 4321"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    assert pod["spec"]["initContainers"][-1]["resources"]["requests"]["cpu"] == "20m"


def test_pods_of_many_shapes_share_with_each_other(space):
    settings = {
        "kind": "ConfigMap",
        "metadata": {"name": "settings"},
        "data": {"PYTHONPATH": "/app", "plugins": "theirs"},
    }
    plugins = {"valueFrom": {"configMapKeyRef": {"name": "settings", "key": "plugins"}}}
    fixed = {"limits": {"cpu": "200m", "memory": "256Mi"}}
    engines = engine("dp0"), engine("dp1", port=8001)
    proxy = engine("proxy", port=8002, restartPolicy="Always")
    space.create(settings, light.pool(hugePageSize="2Mi", sidecar={"resources": {"limits": {"cpu": "500m"}}}))
    space.create(
        light.pod("parallel", *engines, annotations={"containers": "dp0,dp1"}, initContainers=[proxy]),
        light.pod("guaranteed", engine(resources=fixed), securityContext={"runAsUser": 0}),
        light.pod("budget", resources={"limits": {"memory": "128Mi"}}),
        light.pod("host", engine(port=18000), hostNetwork=True),
        light.pod("variables", engine(env={"VLLM_PLUGINS": plugins}, envFrom=[{"configMapRef": {"name": "settings"}}])),
    )

    save(space, "host", "prompt", port=18000)
    for name in ("parallel", "guaranteed", "budget", "variables"):
        expect_hit(space, name, "prompt")
    expect_hit(space, "parallel", "prompt", port=8001)
    assert space.get("pods", "guaranteed")["status"]["qosClass"] == "Guaranteed"
    variables = call(space, "variables", "/env")
    assert (variables["PYTHONPATH"], variables["VLLM_PLUGINS"]) == ("/kvpool/python:/app", "kvpool,theirs")


def test_a_pod_whose_pool_is_missing_runs_as_it_is_with_a_warning_and_is_counted(http, space):
    def counts():
        sample = f'kvpool_pods_without_sidecar{{namespace="{space.name}",pool="chat"}}'
        return [samples.get(sample) for samples in operator_metrics(http).values()]

    assert "no KVPool named 'chat'" in space.apply(light.pod("a")).stderr
    until(lambda: is_ready(space.get("pods", "a")))
    assert "initContainers" not in space.get("pods", "a")["spec"]
    until(lambda: counts() == [1, 1])
    space.delete("pods", "a")
    until(lambda: counts() == [None, None])


def test_a_pod_that_comes_three_seconds_before_its_pool_gets_its_sidecar(space):
    later = threading.Timer(3, space.create, [light.pool()])
    later.start()
    pod = space.post(light.pod("a"), dryRun="All").json()
    later.join()
    assert pod["spec"]["initContainers"][-1]["name"] == "kvpool"
