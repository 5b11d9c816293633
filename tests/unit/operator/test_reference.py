"""The CRD, the chart, the operator and the manual say the same things."""

import json
import re

import pytest
import yaml

from kvpool_common.api.defaults import DEFAULT_OWNER_THRESHOLD
from kvpool_common.policy import POLICIES
from kvpool_operator.injection import mesh
from kvpool_operator.injection.inject import injected
from kvpool_operator.kube import names
from kvpool_operator.status.conditions import Reason
from tests.unit.operator.builders import IMAGE, ROOT, SCHEMA, manifest, pool

REFERENCE = (ROOT / "docs/kvpool.md").read_text()


def rows(schema, path):
    for name, field in schema.get("properties", {}).items():
        if "description" in field:
            default = f"`{json.dumps(field['default'])}` " if field.get("default", {}) != {} else ""
            yield f"| `{path}.{name}` | {default}| {field['description']} |"
            yield from rows(field, f"{path}.{name}")


def table_of_fields():
    return [row for part in ("spec", "status") for row in rows(SCHEMA["properties"][part], part)]


def test_the_chart_installs_the_crd_as_it_is():
    assert (ROOT / "charts/kvpool/files/crd.yaml").read_text() == (ROOT / "crds/kvpools.yaml").read_text()


def test_the_crd_offers_the_metaservers_policies():
    reclaim = SCHEMA["properties"]["spec"]["properties"]["reclaim"]["properties"]
    assert set(reclaim["policy"]["enum"]) == set(POLICIES)
    assert reclaim["ownerThreshold"]["default"] == DEFAULT_OWNER_THRESHOLD


def test_the_reference_lists_the_crds_fields():
    assert re.findall(r"^\| `(?:spec|status)\.[\w.]+` \|.*", REFERENCE, re.MULTILINE) == table_of_fields()


def test_the_reference_lists_every_reason_and_annotation():
    listed = re.findall(r"^\| (?:True|False|Unknown) \| `(\w+)`", REFERENCE, re.MULTILINE)
    listed_events = re.findall(r"^\| (?:Normal|Warning) \| `(\w+)`", REFERENCE, re.MULTILINE)
    assert listed + listed_events == list(Reason)
    annotations = {value for name, value in vars(names).items() if name.endswith("_ANNOTATION")}
    assert set(re.findall(r"^\| `(kvpool.io/[\w-]+)`", REFERENCE, re.MULTILINE)) == annotations


@pytest.mark.parametrize("reason", re.findall(r"^\| False \| `(\w+)`", REFERENCE, re.MULTILINE))
def test_each_fault_has_a_cure(reason):
    assert f"`{reason}`" in (ROOT / "docs/troubleshooting.md").read_text()


def test_the_reference_names_all_that_injection_adds():
    its_pool = pool(salt="s", decodeCheckpoints=2, disk={"size": "1Ti", "volume": {"emptyDir": {}}})
    spec = injected(manifest(annotations={"role": "mixed"}), its_pool, IMAGE)["spec"]
    added = (
        spec["initContainers"] + spec["volumes"] + spec["containers"][0]["env"] + spec["initContainers"][-1]["ports"]
    )
    assert [each["name"] for each in added if f"`{each['name']}`" not in REFERENCE] == []
    assert [name for name in mesh.ANNOTATIONS if f"`{name}`" not in REFERENCE] == []


def test_each_value_of_the_chart_is_in_its_schema_and_in_the_manual():
    values = yaml.safe_load((ROOT / "charts/kvpool/values.yaml").read_text())
    schema = json.loads((ROOT / "charts/kvpool/values.schema.json").read_text())
    manual = (ROOT / "docs/install.md").read_text()
    assert values.keys() == schema["properties"].keys()
    assert [name for name in values if not re.search(rf"`{name}[`.]", manual)] == []
