import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest

from kvpool_operator.injection import mesh
from kvpool_operator.injection.webhook import admit, mesh_annotations
from kvpool_operator.install import install
from kvpool_operator.kube.api import ApiError
from kvpool_operator.kube.models import NO_RULES, ObjectMeta
from tests.unit.operator.builders import IMAGE, engine, manifest, pod, pool, quota


class Answers:
    """An API server that gives these answers, one for each question about a pool."""

    def __init__(self, *answers, rules=NO_RULES, pods=()):
        self.answers, self.stored_rules, self.stored_pods = iter(answers), rules, pods

    async def rules(self, namespace):
        return self.stored_rules

    async def pods(self, namespace, pool, *, not_older_than):
        return self.stored_pods

    async def pool(self, namespace, name):
        if isinstance(answer := next(self.answers), Exception):
            raise answer
        return answer

    async def namespace(self, name):
        return ObjectMeta(name, annotations={"config.linkerd.io/skip-outbound-ports": "443"})


def test_a_pool_that_arrives_just_after_its_pod_is_waited_for(monkeypatch):
    monkeypatch.setattr(asyncio, "sleep", AsyncMock())
    pod, outcome, warning = asyncio.run(admit(manifest(), Answers(None, None, pool()), IMAGE))
    assert (pod["spec"]["initContainers"][-1]["name"], outcome, warning) == ("kvpool", "injected", None)


@pytest.mark.parametrize("failure", [ApiError("timed out"), KeyError("a bug")])
def test_no_failure_of_the_operator_keeps_a_pod_out(failure):
    pod, outcome, warning = asyncio.run(admit(manifest(), Answers(failure), IMAGE))
    assert (pod, outcome) == (manifest(), "failed")
    assert "added no sidecar" in warning
    assert asyncio.run(mesh_annotations(manifest(), Answers(failure))) == {}


def test_before_the_mesh_a_pod_gains_the_meshs_annotations_as_injection_gives_them():
    early = asyncio.run(mesh_annotations(manifest(), Answers(pool())))
    admitted = asyncio.run(admit(manifest(), Answers(pool()), IMAGE)).pod
    assert early == {name: admitted["metadata"]["annotations"][name] for name in mesh.ANNOTATIONS}


def test_a_pod_that_cannot_join_gains_no_annotation_before_the_mesh():
    assert asyncio.run(mesh_annotations(manifest(annotations={"role": "none"}), Answers(pool()))) == {}
    assert asyncio.run(mesh_annotations(manifest(), Answers(pool(), rules=quota({"requests.memory": "1Mi"})))) == {}


def test_a_label_for_a_services_selector_costs_no_pod_its_sidecar():
    labelled = manifest()
    labelled["metadata"]["labels"]["kvpool.io/role"] = "prefill"
    assert asyncio.run(admit(labelled, Answers(pool()), IMAGE)).outcome == "injected"


def test_the_installed_folder_alone_gives_an_engine_the_plugin(tmp_path):
    install(tmp_path)
    install(tmp_path)
    find = "import importlib.metadata as m; print(*(e.load() for e in m.entry_points(group='vllm.general_plugins')))"

    found = subprocess.check_output([sys.executable, "-S", "-c", find], cwd=tmp_path, text=True)

    assert found.startswith("<function register ")
    assert sorted(path.name.partition("-")[0] for path in tmp_path.iterdir()) == [
        "kvpool",
        "kvpool",
        "sitecustomize.py",
    ]


@pytest.mark.parametrize(
    ("owned", "ends_in", "outcome"), [(True, 30, "injected"), (False, 30, "skipped"), (True, -30, "skipped")]
)
def test_under_a_full_quota_only_a_pod_whose_predecessor_is_ending_is_left_to_wait(owned, ends_in, outcome):
    new = manifest(engine(resources={"requests": {"memory": "1Gi"}}))
    new["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": "chat"}] if owned else []
    old = pod("old", deletionTimestamp=(datetime.now(UTC) + timedelta(seconds=ends_in)).isoformat())
    api = Answers(pool(), rules=quota({"memory": "4Gi"}, {"memory": "2560Mi"}), pods=[old])

    admission = asyncio.run(admit(new, api, IMAGE))

    assert (admission.outcome, admission.pod["spec"] == new["spec"]) == (outcome, outcome == "skipped")
    kept = admission.pod["metadata"]["annotations"].get("kvpool.io/no-room", "")
    assert kept.startswith("ResourceQuota team leaves 512Mi of memory") == (outcome == "skipped")
