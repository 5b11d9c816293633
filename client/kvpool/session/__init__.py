"""An engine's way to its sidecar, which never makes the engine fail or hang.

`session` has the calls. It rests on an `attachment`, which holds one `connection` to the socket and the `mapping` of
the pool, and renews them in the background when either side restarts. While there is no connection, every call answers
at once, as an empty pool would. `forgotten` hides the blocks that a reset has left for the pod's other engines.
"""
