"""Let the caller's signal handlers raise through the client.

Python runs a handler on the main thread, in the middle of whatever that is doing. So Ctrl-C, or the TimeoutError of an
alarm, can come out of any call here: it must reach the caller, and leave no lease open.
"""

import sys
import threading
import traceback
from collections.abc import Callable

_OURS = sys.stdlib_module_names | {"kvpool", "msgspec", "numpy"}
_ATTEMPTS = 8


def reraise_if_callers(error: BaseException) -> None:
    """Call this before an error is taken for the sidecar's. One that has passed through other code is a handler's."""
    if isinstance(error, OSError) and error.errno and not isinstance(error, TimeoutError):
        return  # the system's, even if it has passed through a library that wraps sockets
    if threading.current_thread() is threading.main_thread():
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _OURS:
                raise error


def clean_up(action: Callable[[], None], attempts: int = _ATTEMPTS) -> None:
    """Run `action`, which is short and safe to repeat, to its end even if further signals interrupt it."""
    try:
        action()
    except BaseException:
        if attempts > 1:
            clean_up(action, attempts - 1)
        raise
