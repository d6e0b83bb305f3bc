"""What a cause is, what it is given, and what it returns."""
