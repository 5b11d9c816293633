"""The sidecar: one pod's block pool, and its exchange with peers. Internal."""
