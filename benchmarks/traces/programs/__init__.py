"""Small PyTorch programs, each with a fault and its fix. Only these modules need PyTorch."""
