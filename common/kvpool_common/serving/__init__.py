"""The daemons' HTTP and gRPC servers.

Anyone in the cluster can reach these ports, so each has limits and deadlines. At a limit a stranger gives way, and
never a member or a probe.
"""
