"""The deadlines that engines, sidecars and the metaserver rely on each other to keep, in seconds.

Whoever waits must wait longer than whoever works, or it gives up on work that was about to end and blames a healthy
part. So a load from a peer has a ladder: the fetch gives up first, then the engine's call, then the peer's lease, then
the READ itself, and last the engine's own lease. `tests/unit/client/test_deadlines.py` checks every such order.

A period that concerns one module alone, such as how often it polls, stays in that module.
"""

# An engine and its sidecar.
SCHEDULER_CALL = 0.25  # for a call from vLLM's scheduler. After one is missed, none is made until the sidecar answers.
SCHEDULER_STEP = 0.25  # of one step for searches and their leases, and as much again for saves
HANDSHAKE = 2.0  # for the sidecar to answer an engine that attaches
PROBE = 2.0  # for the sidecar to answer the background thread that watches it
SLOW_ENGINE = 5  # for an engine to send all of its handshake, and to take a reply
SIDECAR_AWAY = 3.0  # for which an engine with nothing else to do holds blocks back for a sidecar that has gone away
READ_LEASE = 30.0  # of an engine on its own pool's blocks

# A request that looks for its prefix at peers.
QUEUE_PLACE = 1.0  # for which it keeps its place in vLLM's queue; a sick peer may take far longer
LOCATE = 2.0  # to learn which blocks peers have
REMOTE_CALL = 4.5  # without progress, for any call of an engine that involves other machines
QUICK_FETCH = 0.1  # one that is expected within this is awaited, even if computing would be quicker
STALLED_FETCH = 1.0  # without a new block, after which it is awaited for no longer than computing would take
WHOLE_FETCH = 15.0  # for all of its blocks to arrive, however steadily they come

# A sidecar that fetches from a peer.
FETCH_PROGRESS = 3.0  # for a piece to arrive once its turn has come, and for trying other owners of one that did not
FETCH_HEARTBEAT = 1.0  # between signs to the engine that its fetch goes on
PEER_CALL = 1.0  # for Lease or Release
AVOID_PEER = 3.0  # after it has failed
PEER_LEASE = 10.0  # on the blocks that a peer is reading
STUCK_READ = 15.0  # after which the NIXL agent is killed, since nothing else cancels a READ

# A sidecar and a disk.
DISK_ADOPTION = 0.5  # for which a new engine's lookups wait for the blocks that earlier pods have left
PEER_DISK = 1.5  # for an owner to read a piece from its disk, before it answers Lease
RECORD_RESET = 0.1  # for an engine's reset to be noted on the volume, before the engine goes on
CLOSE_DISK = 1.0  # for the tables to be saved at the end

# The gate in front of a NIXL agent.
GATE_KNOCK = 1.0  # to check that a peer's gate answers
GATE_CONNECT = 2.0  # for an outgoing connection and its handshake. The agent stands still meanwhile.
GATE_ADMIT = 3.0  # for an incoming connection's handshake
FROZEN_AGENT = 4.0  # of silence, after which the agent is replaced

# A sidecar and the metaserver.
DIRECTORY_BEHIND = 0.25  # for an answer, after which no further query joins the requests that wait
DIRECTORY_QUERY = 1.0  # to learn the owners of some keys
DIRECTORY_ANSWER = 3.0  # for any other request, after which the metaserver counts as away
DIRECTORY_SILENCE = 10.0  # after which the stream is replaced, and the whole pool must be listed again
MEMBER_HEARTBEAT = 1.0  # between a sidecar's requests, at the most
HIDE_MEMBER = 3.0  # of silence, after which nobody is sent to it
FORGET_MEMBER = 20.0  # of silence, after which its records are dropped

# A sidecar's daemon and its supervisor.
FROZEN_DAEMON = 5.0  # without a heartbeat, after which it is replaced
DRAIN = 3.0  # for peers to finish reading, once it is told to stop
LAST_ANSWERS = 2.0  # after that, for gRPC to send what it still owes
STOP_DAEMON = 8.0  # for all of that, after which it is killed
