"""A run's tables as columns and series, and the figures that need no timeline."""
