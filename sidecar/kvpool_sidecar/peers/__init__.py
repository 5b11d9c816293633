"""The exchange between sidecars: lease blocks at their owner, read them, and confirm that the lease held.

`source` is the reader's side, which calls through `client`, and `service` is the owner's. `auth` signs both directions.
"""
