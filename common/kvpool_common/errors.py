"""The error that the command line shows as one line."""


class StartupError(Exception):
    """A command cannot start. The message is one line that names the cause and the cure."""
