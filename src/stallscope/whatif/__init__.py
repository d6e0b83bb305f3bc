"""What the same work would have taken with some losses removed."""
