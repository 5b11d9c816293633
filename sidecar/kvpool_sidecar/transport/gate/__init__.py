"""The gate: the NIXL agent gets a TCP connection only after its other end has proved that it has the pool's token.

NIXL has no authentication, and whoever talks to an agent can read and write all of its memory. So before the agent
starts NIXL, it has the kernel hand its socket calls to the daemon (`seccomp`). The daemon listens and connects in its
place (`sockets`), and runs a handshake with the daemon at the other end (`handshake`). Then the agent gets the
connection itself, so no block passes through the gate. None of this needs a privilege.

Addresses count for nothing, so the gate also keeps out another container of the pod, and a neighbour on the host's
network. The agent can connect only to ports that a member has named in a call for a lease, or in its answer.

Invariant: the agent never holds a listening TCP socket, or a connected one whose handshake has not succeeded.
"""
