"""The `kvpool` command. Internal."""
