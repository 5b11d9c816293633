"""The sidecar: one pod's block pool, and its exchange with peers. Internal.

It decides which block lives in which slot, and hands out leases. The bytes are moved by others: engines copy for
themselves, and a NIXL agent reads from peers. The `supervisor` restarts the `daemon`, in which `app` wires these up:

- `engines` serves the pod's engines, and `peers` the other sidecars.
- `fetch` brings blocks in, `directory` talks to the metaserver, and `transport` runs the agent.
- `hand_over` moves a leaving pod's blocks to the others.
- `lifecycle` opens and carves the pool, whose memory is `storage`.
- `local_pool` holds the one lock round the `cache`, which is pure bookkeeping. All of the above go through it.
"""
