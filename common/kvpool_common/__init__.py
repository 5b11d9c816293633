"""What the sidecar and the metaserver have in common."""
