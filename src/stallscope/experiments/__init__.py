"""Plans of experiments: reading and writing them, their order, and what a trial does."""
