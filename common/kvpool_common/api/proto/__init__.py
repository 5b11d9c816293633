"""The gRPC interfaces. `make protos` writes the stubs."""
