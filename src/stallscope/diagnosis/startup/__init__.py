"""The diagnosis of a server's start."""
