"""What kvpool does in an engine's scheduler."""
