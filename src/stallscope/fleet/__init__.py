"""The same recorders, load and search as Ray actors."""
