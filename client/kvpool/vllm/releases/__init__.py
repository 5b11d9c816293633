"""The releases of vLLM that kvpool works with, and an adapter for each group of them.

An adapter is a folder. Its `connector.Connector` subclasses the shared code in `kvpool.vllm.adapter` where the group
differs, and its `names.NAMES` lists what both rely on. An adapter may build on the next newer one, and never on an
older one, so the oldest can be deleted.

The plugin loads this module in any image, so it uses the standard library alone, in syntax that old Pythons can read.
"""

from __future__ import annotations

import importlib
from typing import Any

from kvpool.engine.stand_down import Unsupported
from kvpool.vllm.releases.name_check import missing_names

ADAPTERS = {  # by minor release, oldest first
    "0.31": "v0_31",
    "0.32": "v0_31",
    "0.33": "v0_31",
    "0.34": "v0_34",
    "0.35": "v0_35",
    "0.36": "v0_36",
}


def adapter_for(version: str) -> str:
    """Return the name of the package that adapts this version of vLLM."""
    release = ".".join(version.split(".")[:2])
    if release not in ADAPTERS:
        oldest, *_, newest = ADAPTERS
        raise Unsupported(f"This is vLLM {version}. Use an image with vLLM {oldest} to {newest}.")
    return f"{__name__}.{ADAPTERS[release]}"


def load_connector(version: str) -> Any:
    """Return the adapter's connector class. A nightly build or a fork may lack what the release has, so check first."""
    adapter = adapter_for(version)
    missing = missing_names(importlib.import_module(f"{adapter}.names").NAMES)
    if missing:
        raise Unsupported(f"This build of vLLM {version} lacks {missing[0]}. Use an official release's image.")
    return importlib.import_module(f"{adapter}.connector").Connector
