"""One verdict for a run that spans hosts."""
