"""docs/monitoring.md lists what the daemons and the chart offer: no more, and no less."""

import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvpool_cli.local.fleet import Fleet
from tests.monitoring.chart import CHART, ROOT, alert_rules

MANUAL = (ROOT / "docs/monitoring.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def daemons():
    with Fleet() as fleet:
        daemons = {"metaserver": fleet.metaserver(), "sidecar": fleet.sidecar()}
        fleet.wait_ready()
        yield daemons


def table(heading):
    """Return the cells of the table under a heading, less its head."""
    section = MANUAL.partition(f"# {heading}\n")[2].partition("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]


def quoted(cell):
    return re.findall("`(.+?)`", cell)


@pytest.mark.parametrize("name", ["metaserver", "sidecar"])
def test_the_routes_and_their_answers_are_those_of_the_openapi_schema(daemons, name):
    offered = {
        f"{method.upper()} {path}": set(re.findall(r"schemas/(\w+)", str(operation["responses"]["200"])))
        for path, operations in daemons[name].get("/openapi.json")["paths"].items()
        for method, operation in operations.items()
    }
    offered["GET /openapi.json"] = set()  # the schema leaves itself out

    rows = [row for row in table("Admin API") if row[1] in (name, "both")]
    assert {quoted(route)[0]: set(quoted(answer)) for route, _, answer in rows} == offered


def test_the_fields_are_those_of_the_openapi_schema(daemons):
    offered = {
        name: set(schema["properties"])
        for daemon in daemons.values()
        for name, schema in daemon.get("/openapi.json")["components"]["schemas"].items()
        if "properties" in schema
    }
    listed = {}
    for name, fields, _ in table("Fields"):
        for field in quoted(fields):
            listed.setdefault(quoted(name)[0], set()).update(listed.get(field, [field]))  # an object's name: its fields

    assert listed == offered


@pytest.mark.parametrize("name", ["metaserver", "sidecar"])
def test_the_metrics_and_their_labels_are_those_served(daemons, name):
    served = {}
    for family in text_string_to_metric_families(daemons[name].metrics_text()):
        if family.type == "histogram":
            served[family.name] = set()
            continue
        for sample in family.samples:
            served.setdefault(sample.name, set()).update(sample.labels, sample.labels.values())

    assert {quoted(metric)[0]: set(quoted(labels)) for metric, labels, _ in table(f"Metrics of a {name}")} == served


def test_the_alerts_are_those_of_the_chart():
    shipped = [[f"`{rule['alert']}`", rule["for"], rule["labels"]["severity"]] for rule in alert_rules()]

    assert [row[:3] for row in table("Alerts")] == shipped


def test_the_values_are_those_of_the_chart():
    values = yaml.safe_load((CHART / "values.yaml").read_text())["monitoring"]

    assert [row[0] for row in table("Prometheus and Grafana")] == [f"`monitoring.{name}`" for name in values]
