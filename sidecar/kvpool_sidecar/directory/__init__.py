"""The metaserver's client."""
