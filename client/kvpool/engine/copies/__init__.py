"""What kvpool does in each rank."""
