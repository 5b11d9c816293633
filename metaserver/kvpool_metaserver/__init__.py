"""The metaserver: who holds which block. Internal."""
