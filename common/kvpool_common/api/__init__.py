"""What the daemons say to each other."""
