"""`experiment` and `diagnose --prove`: starting variants in turn, and judging them."""
