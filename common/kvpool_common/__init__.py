"""What the sidecar, the metaserver and the operator share.

`api` is what they say to each other, `policy` the reclaim policies that a sidecar and the metaserver each run half of,
`auth` the pool's token, and `serving` their HTTP and gRPC servers. Import nothing in this file: the supervisor loads
`process` with the standard library alone.
"""
