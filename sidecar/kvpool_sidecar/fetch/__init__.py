"""Bring blocks that this pool lacks into it.

The `fetcher` takes a plain request, asks a `source` who has the blocks, picks owners by `routes`, and owns the leases
on this side. It knows nothing of engines, gRPC or NIXL.
"""
