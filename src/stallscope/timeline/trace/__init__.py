"""A trace as a graph of dependencies."""
