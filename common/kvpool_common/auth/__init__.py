"""Who may call a daemon: whoever has the pool's `token`.

Daemons show `proofs` of it and never send it. With no token, which is allowed on loopback alone, `socket_owner` names
the user behind a connection.
"""
