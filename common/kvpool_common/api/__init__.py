"""What the daemons say to each other: gRPC messages, the reports inside them, and the JSON of their status.

A pod keeps its old sidecar until it restarts, so either end may be of another release. Fields are only ever added.
"""
