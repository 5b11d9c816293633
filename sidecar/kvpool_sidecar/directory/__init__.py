"""This sidecar's side of the metaserver's directory.

`stream` is one gRPC stream, `client` turns it into `owners(keys)` and `report(changes)`, and `reporter` keeps the
sidecar joined and its pool listed, with a `back_off` between its tries. No save or local hit waits for any of them.
"""
