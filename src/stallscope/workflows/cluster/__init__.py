"""Recording on a Ray cluster."""
