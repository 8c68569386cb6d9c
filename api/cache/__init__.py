"""Results of nodes, kept for `CachePolicy`."""
