"""The Kubernetes operator and its injection webhook. Internal."""
