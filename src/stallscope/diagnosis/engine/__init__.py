"""One engine under a load: its ranking, and what the result says of it alone."""
