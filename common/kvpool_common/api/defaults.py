"""What a pool does unless it is told otherwise. The CRD has the same defaults."""

DEFAULT_POLICY = "two-class"
DEFAULT_OWNER_THRESHOLD = 3
DEFAULT_HAND_OVER_SECONDS = 25  # what the usual grace period of 30 s allows
DEFAULT_DRIVE_WRITES_PER_DAY = 3  # what a common drive is rated for

DAY_SECONDS = 86_400


def default_write_rate(disk_size: int) -> float:
    """In bytes a second."""
    return DEFAULT_DRIVE_WRITES_PER_DAY * disk_size / DAY_SECONDS
