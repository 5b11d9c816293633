"""Serving HTTP and gRPC."""
