"""Fetching blocks."""
