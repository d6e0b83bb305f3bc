"""What each engine did in each slice of time, and what that cost its requests."""
