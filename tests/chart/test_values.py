"""Each value that the chart accepts has an effect. tests/cluster installs what it renders."""

import json
import shutil
import subprocess

import pytest
import yaml

from harness.cluster.release import CHART, ROOT
from harness.released import RELEASE

SCHEMA = json.loads((ROOT / "charts/kvpool/values.schema.json").read_text())
DIGEST = "sha256:" + "a" * 64
BASE = {"image": {"repository": "team/kvpool"}, "monitoring": {"alerts": True}}
POD = "Deployment.spec.template.spec"
CONTAINER = f"{POD}.containers.0"
TERM = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}
SPREAD = {"maxSkew": 2, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
OURS = {"matchLabels": {"app.kubernetes.io/name": "kvpool-operator"}}

# For each value: a setting, the place in the objects that it changes, and what must be there.
EFFECTS = {
    "global.imageRegistry": ("mirror:5000", f"{CONTAINER}.image", "mirror:5000/team/kvpool:0.1.0"),
    "global.imagePullSecrets": (["a", {"name": "b"}], f"{POD}.imagePullSecrets", [{"name": "a"}, {"name": "b"}]),
    "global.commonLabels": ({"team": "a"}, "Service.metadata.labels.team", "a"),
    "global.priorityClassName": ("high", f"{POD}.priorityClassName", "high"),
    "image.registry": ("mirror.example/", f"{CONTAINER}.image", "mirror.example/team/kvpool:0.1.0"),
    "image.repository": ("other", f"{CONTAINER}.image", "other:0.1.0"),
    "image.tag": ("2", f"{CONTAINER}.image", "team/kvpool:2"),
    "image.digest": (DIGEST, f"{CONTAINER}.args.1", f"--image=team/kvpool:0.1.0@{DIGEST}"),
    "image.pullPolicy": ("Never", f"{CONTAINER}.imagePullPolicy", "Never"),
    "crds.enabled": (False, "CustomResourceDefinition", None),
    "crds.keep": (False, "CustomResourceDefinition.metadata.annotations", None),
    "watchNamespaces": (["a", "b"], f"{CONTAINER}.args.8", "--namespaces=a,b"),
    "commonLabels": ({"team": "a"}, "Deployment.spec.template.metadata.labels.team", "a"),
    "commonAnnotations": ({"note": "a"}, "Service.metadata.annotations", {"note": "a"}),
    "replicaCount": (3, "Deployment.spec.replicas", 3),
    "podDisruptionBudget.enabled": (False, "PodDisruptionBudget", None),
    "podDisruptionBudget.minAvailable": ("50%", "PodDisruptionBudget.spec.minAvailable", "50%"),
    "podDisruptionBudget.maxUnavailable": (0, "PodDisruptionBudget.spec.maxUnavailable", 0),
    "podLabels": ({"team": "a"}, "Deployment.spec.template.metadata.labels.team", "a"),
    "podAnnotations": ({"note": "a"}, "Deployment.spec.template.metadata.annotations", {"note": "a"}),
    "priorityClassName": ("high", f"{POD}.priorityClassName", "high"),
    **{
        f"affinity.{kind}": (TERM, f"{POD}.affinity.{kind}", TERM)
        for kind in ("nodeAffinity", "podAffinity", "podAntiAffinity")
    },
    "topologySpreadConstraints": ([SPREAD], f"{POD}.topologySpreadConstraints", [SPREAD | {"labelSelector": OURS}]),
    "podSecurityContext": ({"fsGroup": 5}, f"{POD}.securityContext.fsGroup", 5),
    "containerSecurityContext": ({"runAsUser": 5}, f"{CONTAINER}.securityContext.runAsUser", 5),
    "imagePullSecrets": ([{"name": "a"}], f"{POD}.imagePullSecrets", [{"name": "a"}]),
    "resources.requests": ({"cpu": 1}, f"{CONTAINER}.resources.requests.cpu", 1),
    "resources.limits": ({"cpu": 1}, f"{CONTAINER}.resources.limits.cpu", 1),
    "nodeSelector": ({"a": "b"}, f"{POD}.nodeSelector", {"a": "b"}),
    "tolerations": ([{"operator": "Exists"}], f"{POD}.tolerations", [{"operator": "Exists"}]),
    "certManager.enabled": (True, "Certificate.spec.secretName", "kvpool-webhook-tls"),
    "monitoring.podMonitor": (True, "PodMonitor.kind", "PodMonitor"),
    "monitoring.dashboard": (True, "ConfigMap.metadata.name", "kvpool-dashboard"),
    "monitoring.alerts": (False, "PrometheusRule", None),
    "monitoring.labels": ({"release": "a"}, "PrometheusRule.metadata.labels.release", "a"),
}


def helm_template(*settings, chart=CHART):
    flags = [f"--set-json={name}={json.dumps(value)}" for name, value in settings]
    command = ["helm", "template", "kvpool", chart, "--namespace=kvpool-system", "--values=-", *flags]
    return subprocess.run(command, input=json.dumps(BASE), capture_output=True, text=True)


def objects(*settings, chart=CHART):
    done = helm_template(*settings, chart=chart)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]


def at(made, place):
    found = {each["kind"]: each for each in made}
    for step in place.split("."):
        if isinstance(found, list):
            found = dict(enumerate(found))
        found = (found or {}).get(int(step) if step.isdigit() else step)
    return found


def leaves(schema, prefix=""):
    for name, field in schema["properties"].items():
        yield from leaves(field, f"{prefix}{name}.") if "properties" in field else [prefix + name]


@pytest.fixture(scope="module")
def defaults():
    return objects()


def test_the_table_has_every_value():
    assert sorted(EFFECTS) == sorted(leaves(SCHEMA))


@pytest.mark.parametrize("name", EFFECTS)
def test_a_value_has_its_effect(defaults, name):
    setting, place, expected = EFFECTS[name]

    assert at(objects((name, setting)), place) == expected != at(defaults, place)


def test_by_default_two_replicas_are_spread_probed_and_have_a_budget(defaults):
    assert at(defaults, "Deployment.spec.replicas") == 2
    assert at(defaults, "PodDisruptionBudget.spec.maxUnavailable") == 1
    assert at(defaults, "PodDisruptionBudget.spec.selector") == at(defaults, "Deployment.spec.selector")
    assert at(defaults, f"{POD}.topologySpreadConstraints.0.topologyKey") == "kubernetes.io/hostname"
    assert {"startupProbe", "readinessProbe", "livenessProbe"} <= at(defaults, CONTAINER).keys()


def test_the_charts_crd_is_the_one_that_can_be_applied_apart(defaults):
    assert (
        at(defaults, "CustomResourceDefinition.spec")
        == yaml.safe_load((ROOT / "crds/kvpools.yaml").read_text())["spec"]
    )


@pytest.mark.parametrize("cert_manager", [False, True])
def test_common_labels_and_annotations_are_on_every_object(cert_manager):
    made = objects(
        ("commonLabels.team", "a"),
        ("commonAnnotations.note", "b"),
        ("certManager.enabled", cert_manager),
        ("watchNamespaces", ["a"]),
        ("monitoring.podMonitor", True),
        ("monitoring.dashboard", True),
    )

    assert {(each["metadata"]["labels"]["team"], each["metadata"]["annotations"]["note"]) for each in made} == {
        ("a", "b")
    }


@pytest.mark.parametrize("repository", ["old.example/team/kvpool", "localhost/team/kvpool", "old:5000/team/kvpool"])
def test_a_registry_replaces_the_repositorys_own_and_the_global_one_wins(repository):
    made = objects(("image.repository", repository), ("image.registry", "loses"), ("global.imageRegistry", "mirror"))

    assert at(made, f"{CONTAINER}.image") == "mirror/team/kvpool:0.1.0"


def test_with_a_list_of_namespaces_nothing_is_bound_or_called_outside_them():
    made = objects(("watchNamespaces", ["a", "b"]))

    bound = [(each["kind"], each["metadata"].get("namespace")) for each in made if "roleRef" in each]
    assert sorted(bound) == [("RoleBinding", name) for name in ("a", "b", "kvpool-system")]
    selectors = [hook["namespaceSelector"] for each in made for hook in each.get("webhooks", [])]
    assert [each["matchExpressions"][0]["values"] for each in selectors] == [["a", "b"]] * 3


@pytest.mark.parametrize(
    ("name", "setting", "words"),
    [
        ("global.storageClass", "fast", "global.storageClass would have no effect"),
        ("securityContext", {}, "securityContext"),
        ("replicas", 3, "replicas"),
        ("image.digest", "abc", "digest"),
        ("image.registry", "https://mirror", "registry"),
        ("watchNamespaces", ["a,b"], "watchNamespaces"),
        ("podDisruptionBudget", {"minAvailable": 1, "maxUnavailable": 1}, "Remove one"),
        ("podLabels", {"app.kubernetes.io/name": "mine"}, "by which kvpool finds its pods"),
        ("global.commonLabels", {"kvpool.io/pool": "chat"}, "global.commonLabels sets kvpool.io/pool"),
        ("image.repository", f"kvpool@{DIGEST}", "to image.digest"),
    ],
)
def test_a_value_that_could_have_none_is_refused(name, setting, words):
    assert words in helm_template((name, setting)).stderr


def without_certificates(made):
    return [each for each in made if each["kind"] not in ("Secret", "MutatingWebhookConfiguration")]


def test_an_upgrade_with_reuse_values_from_the_release_gives_todays_defaults(defaults, tmp_path):
    """That flag puts the installed chart's values.yaml in the place of the new one."""
    chart = shutil.copytree(CHART, tmp_path / "kvpool")
    released = subprocess.check_output(["git", "show", f"{RELEASE}:charts/kvpool/values.yaml"], cwd=ROOT)
    (chart / "values.yaml").write_bytes(released)

    assert without_certificates(objects(chart=chart)) == without_certificates(defaults)
    assert at(objects(("crds.keep", False), ("replicaCount", 0), chart=chart), "Deployment.spec.replicas") == 0


@pytest.mark.parametrize("name", ["commonLabels", "commonAnnotations", "global", "podDisruptionBudget", "crds.keep"])
def test_a_value_that_is_left_empty_has_its_default(defaults, name):
    assert without_certificates(objects((name, None))) == without_certificates(defaults)


def test_as_a_dependency_it_bears_the_globals_of_other_charts(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/kvpool")
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: parent, version: 1.0.0}")

    made = objects(
        ("kvpool", BASE), ("global", {"storageClass": "fast", "imageRegistry": "mirror"}), chart=str(tmp_path)
    )

    assert at(made, f"{CONTAINER}.image") == "mirror/team/kvpool:0.1.0"
