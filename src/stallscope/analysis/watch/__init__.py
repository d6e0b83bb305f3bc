"""A segment of a watch, in which the requests are known only from the engine."""
