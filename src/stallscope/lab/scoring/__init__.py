"""Runs the lab's cases, and scores the diagnoses of their recordings."""
