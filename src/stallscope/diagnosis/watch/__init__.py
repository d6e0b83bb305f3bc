"""The diagnosis of a watch, from sums over its segments."""
