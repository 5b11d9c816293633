"""The workflow that publishes a tag, as far as it can run without GitHub."""

import subprocess
import tomllib
from importlib.metadata import distribution

import yaml

from harness.cluster.kube import run
from harness.cluster.release import ROOT

WORKFLOW = ROOT / ".github/workflows/release.yaml"
PACKAGE = str(ROOT / ".github/package-chart")
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_the_workflow_and_its_script_pass_their_linters():
    subprocess.run(["actionlint", WORKFLOW], check=True)
    subprocess.run(["shellcheck", PACKAGE], check=True)


def test_a_tag_builds_both_architectures():
    workflow = yaml.safe_load(WORKFLOW.read_text())
    steps = workflow["jobs"]["release"]["steps"]

    assert workflow[True] == {"push": {"tags": ["v*"]}}  # YAML reads "on" so
    assert "linux/amd64,linux/arm64" in [step.get("with", {}).get("platforms") for step in steps]


def test_the_packaged_chart_needs_no_value(tmp_path):
    run(PACKAGE, VERSION, "registry.example/kvpool", str(tmp_path))

    rendered = run("helm", "template", str(tmp_path / f"kvpool-{VERSION}.tgz")).stdout
    assert f'image: "registry.example/kvpool:{VERSION}"' in rendered


def test_a_tag_that_is_not_the_sources_version_is_refused(tmp_path):
    refused = run(PACKAGE, "99.0.0", "kvpool", str(tmp_path), check=False)

    assert (refused.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "tag again" in refused.stderr


def test_the_install_page_names_the_modules_that_nixl_calls_proprietary():
    [sentence] = [
        line for line in distribution("nixl-cu12").read_text("METADATA").splitlines() if "Proprietary" in line
    ]
    modules = [word for word in sentence.split("`") if word.endswith(".so")]

    assert modules
    assert [name for name in modules if f"`{name}`" not in (ROOT / "docs/install.md").read_text()] == []
