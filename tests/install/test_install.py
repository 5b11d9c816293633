"""Plain `pip install` into a new environment, away from the checkout. The git URL gives the last commit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# NIXL asks for any torch. Naming one keeps the test the same from run to run, and lets pip find a local CPU build.
TORCH = "torch==2.13.0"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        command = [folder / "venv/bin" / program, *arguments]
        return subprocess.run(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    run("pip", "install", "--no-compile", TORCH)
    return run


def test_the_demo_runs_from_a_wheel(run, tmp_path):
    run("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    run("pip", "uninstall", "--yes", "kvpool")
    run("pip", "install", *tmp_path.glob("kvpool-*.whl"))

    printed = run("kvpool", "replay", "demo")

    rows = [line.split()[-6:] for line in printed.splitlines() if "%" in line and "Unlimited" not in line]
    assert [row[0] for row in rows] == ["lru", "two-class", "keeper"] * 2
    short, ample = ([float(row[1].rstrip("%")) for row in half] for half in (rows[:3], rows[3:]))
    assert short[0] < short[2] < min(ample)


def test_the_demo_runs_from_a_git_url(run):
    run("pip", "uninstall", "--yes", "kvpool")
    run("pip", "install", f"git+{CHECKOUT.as_uri()}")

    (result,) = json.loads(run("kvpool", "replay", "demo", "--tokens", "2M", "--policy", "two-class", "--json"))

    assert result["fetched"] > 0
    assert result["hitRate"] > 0.7
