"""What a pool does unless it is told otherwise. The CRD has the same defaults."""

DEFAULT_POLICY = "two-class"
DEFAULT_OWNER_THRESHOLD = 3
DEFAULT_HAND_OVER_SECONDS = 25  # what the usual grace period of 30 s allows
