"""The one driver: it runs nodes and commits what the rules decide."""
