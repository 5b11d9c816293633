"""Judge the NIXL agent by how its starts end: what to tell the user, and how long to pause. The caller passes the time.

An agent that is replaced now and then is routine. One that cannot start, or keeps exiting soon after its start, is
`trouble`: the sidecar then says that it shares nothing, and tries again after growing pauses.
"""

import logging

from kvpool_common.process import StateLog

SOUND_AFTER_SECONDS = 5.0  # an agent that exits sooner is likely to do so again

_EARLY_EXITS_FORGIVEN = 2
_LONGEST_PAUSE_SECONDS = 30

_ALONE = "so this pod shares nothing with its peers"
_KEEPS_EXITING = f"The NIXL agent keeps exiting, {_ALONE}. Check the sidecar's memory limit and UCX_* variables."


class AgentEnded(Exception):
    """Says why an agent must go."""


class AgentExited(AgentEnded):
    """It went by itself."""


class GateFailed(AgentEnded):
    pass


class AgentHealth:
    def __init__(self, *, gated: bool) -> None:
        self.trouble: str | None = None
        self._gated = gated
        self._network = ""
        self._up_since: float | None = None  # of the present agent
        self._failures = 0  # in a row
        self._log = StateLog()

    def note_no_token(self, error: Exception) -> None:
        self._note_trouble(f"NIXL waits for a token, {_ALONE}. {error}")

    def note_start(self, network: str, *, now: float) -> None:
        self._network, self._up_since = network, now
        if self.trouble != _KEEPS_EXITING:  # or else this one must last first
            self._note_up()

    def note_running(self, *, now: float) -> None:
        if self.trouble and self._up_since is not None and now - self._up_since >= SOUND_AFTER_SECONDS:
            self._note_up()

    def note_end(self, why: Exception, *, now: float) -> float:
        """Return the seconds to pause before the next start."""
        up_since, self._up_since = self._up_since, None
        if isinstance(why, GateFailed):
            self._failures += 1
            self._note_trouble(
                f"The gate that keeps strangers off NIXL's port cannot be set up ({why}), {_ALONE}. It needs Linux 5.9 "
                "or later, and a runtime that allows seccomp user notifications. Or let whoever reaches that port "
                "read and write the pool: set KVPOOL_OPEN_NIXL=true on every sidecar."
            )
        elif up_since is None:
            self._failures += 1
            self._note_trouble(
                f"NIXL does not start ({why}), {_ALONE}. Check its UCX_* variables; for RDMA, also the device and the "
                "limit on locked memory."
            )
        else:
            exited_early = isinstance(why, AgentExited) and now - up_since < SOUND_AFTER_SECONDS
            self._failures = self._failures + 1 if exited_early else 0
            if self._failures > _EARLY_EXITS_FORGIVEN:
                self._note_trouble(_KEEPS_EXITING)
            else:
                self._log.note(logging.WARNING, f"Starting a new NIXL agent, because {why}.")
        return min(_LONGEST_PAUSE_SECONDS, self._failures**2) if self.trouble else 0

    def _note_trouble(self, trouble: str) -> None:
        self.trouble = trouble
        self._log.note(logging.ERROR, trouble)

    def _note_up(self) -> None:
        self.trouble = None
        exposure = "" if self._gated else ", and open to whoever reaches its port"
        self._log.note(logging.INFO, f"NIXL is up, over {self._network}{exposure}.")
