"""The metaserver: it knows which sidecar holds which block. Internal.

It holds hints only, and nothing on disk. A reader asks the owner itself before it trusts an entry, and sidecars list
their pools to a new metaserver. So losing it costs sharing for a moment, and nothing else.

`directory` is the logic, `service` answers batches of requests with it, `streams` carries those over gRPC, `admin`
shows it over HTTP, and `daemon` runs them.
"""
