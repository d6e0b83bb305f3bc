"""A trace as a graph of dependencies, its critical path, and its replay with a change."""
