"""Calls between sidecars."""
