"""Turns each kind of input that is no load of ours into a sample to compare."""
