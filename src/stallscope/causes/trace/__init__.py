"""From a trace to its findings."""
