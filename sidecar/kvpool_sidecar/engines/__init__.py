"""Serve the engines of this pod, on a Unix socket.

`listener` creates the socket, and `server` gives each connection a thread. `registry` decides on its handshake, and
`calls` answers what follows. Only keys and slot numbers cross the socket.
"""
