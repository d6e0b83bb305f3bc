"""Reads an engine's log into numbers and known words."""
