"""Tell prefix-aware routers which blocks the pod's memory and disk hold, among the engine's own KV events.

A router indexes tokens, and a pool key cannot be turned back into them. So the engine describes the blocks that its
requests use, and a thread announces each such block while the pool holds it, however it got there.

- `blocks` has what goes in and what comes out, and `intake` carries descriptions from the scheduler to that thread.
- `catalog` keeps them, in bounded memory. `ledger` knows what the routers have been told, for each medium.
- `announcer` compares the two with the pool, `stream` merges the result with the engine's own events, and `thread`
  drives both.

The scheduler's thread only copies a request's tokens and hashes. Only `disk_watch` makes calls to the sidecar.
"""
