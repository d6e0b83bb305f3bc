"""A run on one timeline, in the JSON trace format that Perfetto opens."""
