"""The released commit, whose programs run beside today's in an upgrade. It comes from git's history."""

import os
import subprocess
from pathlib import Path

RELEASE = "85250f8"


def unpack(folder, *paths):
    archive = subprocess.check_output(["git", "archive", RELEASE, *paths], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def released_packages(folder):
    """Unpack it into `folder`, and return the PYTHONPATH that runs it."""
    packages = ["cli", "client", "common", "metaserver", "operator", "sidecar"]
    unpack(folder, *packages)
    return os.pathsep.join(str(folder / package) for package in packages)
