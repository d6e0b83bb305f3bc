"""Small PyTorch programs. Each takes a size, and returns a `faulty` and a `fixed` step."""
