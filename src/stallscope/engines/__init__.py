"""Each inference engine's metrics, flags and logs, mapped to common names."""
