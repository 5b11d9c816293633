"""Bring blocks that this pool lacks into it.

The `fetcher` takes a plain request, and asks a `source` who has the blocks, unless a `recent` lookup has said so. The
request's `chain` is then cut into pieces, for owners that `routes` picks. Each `piece` waits in its owner's queue
(`queues`), and holds the write lease on this side. `speeds` learns from the pieces how fast each owner delivers.
Nothing here knows of engines, gRPC or NIXL.
"""
