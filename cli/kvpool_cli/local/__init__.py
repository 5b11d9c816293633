"""Daemons as local processes."""
