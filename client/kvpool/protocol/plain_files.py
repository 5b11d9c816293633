"""Open a file beside the socket, where others may be able to plant a link or a pipe.

Standard library only, for any Python that vLLM has run on.
"""

import os
import stat


def open_plain_file(path: str, flags: int, mode: int = 0o644) -> int:
    """Like `os.open`, but never follows a link or waits for a pipe."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        os.close(fd)
        raise OSError(f"{path} is a link, or no plain file.")
    return fd
