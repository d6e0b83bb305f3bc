"""The engine's timeline from the probe's records, where the rest of the analysis infers it."""
