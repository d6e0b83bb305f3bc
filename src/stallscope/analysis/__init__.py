"""Pure functions from a run to latency, a timeline, a budget and a replay."""
