"""`tune`: search, store, and validate through a server."""
