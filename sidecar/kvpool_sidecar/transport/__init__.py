"""Moving bytes between pods."""
