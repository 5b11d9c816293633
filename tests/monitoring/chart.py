"""What Helm makes of the chart."""

import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/kvpool"


def _rendered(*settings):
    command = ["helm", "template", "kvpool", CHART, "--namespace=kvpool-system", "--set=image.repository=kvpool"]
    return subprocess.check_output([*command, *(f"--set=monitoring.{setting}" for setting in settings)], text=True)


def all_objects():
    return [each for each in yaml.safe_load_all(_rendered()) if each]


def monitoring_objects(*settings):
    """Return the objects of templates/monitoring, under settings such as `alerts=true`."""
    text = _rendered(*settings)
    return [yaml.safe_load(part) for part in text.split("---\n") if "/templates/monitoring/" in part.partition("\n")[0]]


def alert_rules():
    return yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
