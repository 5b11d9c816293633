"""The contenders, each behind `Store`. They run in processes of their own, the peers in their own environment."""
