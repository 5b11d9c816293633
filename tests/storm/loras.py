"""LoRA adapters that come and go while clients use them.

Each pod has its own files under the same relative path, in one of two versions. There are more adapters than a pod
keeps in memory, so vLLM drops them and reads their files again all the time. An answer is compared if its pod had one
known version from its start to its end. Other answers may be mixed, without kvpool too, but no block in a pool may be.
"""

import functools
import time
from typing import NamedTuple

from harness.engine import loras

NAMES = ("legal", "medical", "support")
VERSIONS = (0, 1)
OPTIONS = loras.OPTIONS | {"max_loras": 2}
GAP = 25  # answers, between two changes


class Variant(NamedTuple):
    name: str
    version: int

    @property
    def number(self):
        return 1 + NAMES.index(self.name) * len(VERSIONS) + self.version

    def write(self, volume):
        volume.mkdir(exist_ok=True)
        loras.write_lora(volume / self.name, seed=self.number)

    def request(self, volume="."):
        return {"lora_name": self.name, "lora_int_id": self.number, "lora_path": f"{volume}/{self.name}"}


def variants_of(name):
    """The base model's only variant is None."""
    return [Variant(name, version) for version in VERSIONS] if name else [None]


class State(NamedTuple):
    version: int | None  # None while it changes
    changes: int = 0


class Volume:
    """A pod's adapters. Its server runs in `folder`."""

    def __init__(self, folder):
        self.folder, self.states = folder, dict.fromkeys(NAMES, State(0))
        for name in NAMES:
            Variant(name, 0).write(folder)


def load(pod, name, **more):
    pod.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": f"./{name}"} | more)


def _unload_and_load(pod, name):
    pod.post("/v1/unload_lora_adapter", {"lora_name": name})
    load(pod, name)


def _change(reload, pods, pod, draw):
    """Mostly, a pod follows the other one, as in a rolling update."""
    apart = [name for name in NAMES if len({each.volume.states[name].version for each in pods.all}) > 1]
    name = draw.choice(apart if apart and draw.random() < 0.7 else NAMES)
    states, old = pod.volume.states, pod.volume.states[name]
    states[name] = State(None, old.changes + 1)
    Variant(name, 1 - old.version).write(pod.volume.folder)
    time.sleep(draw.choice([0, draw.uniform(0, 3)]))  # in which vLLM may read the files by itself
    with pod.loading_adapters:
        reload(pod, name)
    states[name] = State(1 - old.version, old.changes + 1)


CHANGES = {
    "reload an adapter in place": functools.partial(_change, functools.partial(load, load_inplace=True)),
    "unload and load an adapter": functools.partial(_change, _unload_and_load),
}
