"""`bisect` and `gate`."""
