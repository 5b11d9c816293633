"""Say why an engine runs without the pool. It then serves as it would if kvpool were not installed.

The plugin loads this module in any image, so it uses the standard library alone, in syntax that old Pythons can read.
"""

from __future__ import annotations

import logging

from kvpool.protocol import notices

logger = logging.getLogger("vllm.kvpool")  # below vLLM's logger, to get its format and level


class Unsupported(Exception):
    """The engine cannot use the pool. The message gives the cause, and the cure if there is one."""


def stand_down(socket_path: str, cause: Exception | str, ranks: range = notices.NO_RANKS) -> None:
    """Give the reason in the engine's log and to the sidecar. `ranks` are the data parallel ranks that stand down."""
    reason = cause if isinstance(cause, str) else describe(cause)
    logger.warning("kvpool is off. %s", reason)
    notices.leave_notice(socket_path, notices.STOOD_DOWN, reason, ranks)


def describe(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    # The first line of a pydantic error says only that there is one.
    text = error.errors()[0]["msg"] if hasattr(error, "errors") else f"{type(error).__name__}: {error}"
    return " ".join(text.split())
