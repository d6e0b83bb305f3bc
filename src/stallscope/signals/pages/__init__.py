"""What saved /metrics pages say about the time between them."""
