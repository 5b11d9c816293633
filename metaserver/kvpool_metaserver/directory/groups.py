"""Keep apart the members that cannot fetch from each other, such as those with and without NIXL's gate. No I/O.

Each group's keys are shifted by a constant of its own before they enter the directory. So a member is never sent to
an owner in another group, and never gives up its copy because of one.
"""

import hashlib

import numpy as np

from kvpool.protocol.keys import Keys


class Group:
    def __init__(self, name: str) -> None:
        self.name = name
        self._shift = np.frombuffer(hashlib.sha256(name.encode()).digest(), np.uint64)[0]

    def translate(self, keys: Keys) -> Keys:
        """From a member's keys to the directory's, and back."""
        translated: Keys = keys ^ self._shift
        return translated
