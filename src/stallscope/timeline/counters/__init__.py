"""Request time by phase, and stalls, from the growth of an engine's histograms."""
