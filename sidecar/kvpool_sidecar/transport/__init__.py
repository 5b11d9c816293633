"""Move bytes from a peer's pool into this one. `base` is the interface, and `nixl` implements it.

The side that wants the blocks READs them. A WRITE from the owner could arrive late, in a slot that has another block by
then, and only the reader can know when it has stopped reading. NIXL itself runs in a child process, the `agent`, behind
the `gate`. No other module imports it.
"""
