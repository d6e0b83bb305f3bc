"""Replays of a trace's graph."""
