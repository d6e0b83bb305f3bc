"""The diagnosis of a trace."""
