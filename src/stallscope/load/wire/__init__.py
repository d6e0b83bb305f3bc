"""The streaming HTTP client: connections, replies and event streams."""
