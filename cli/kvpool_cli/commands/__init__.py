"""One module for each command, whose `command` reads the flags and hands over to the package that does the work.

No command imports another. `options` has the flags that the daemons share, and `study` all that `replay` and
`simulate` share. `kvpool --help` imports every command, so a daemon's libraries, such as gRPC and kopf, are imported
only when its command runs.
"""
