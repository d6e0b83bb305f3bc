"""Tries each source of signals, without any load, and says how to unlock those that fail."""
