"""An engine's connection to its sidecar."""
