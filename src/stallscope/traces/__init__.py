"""Reads the files of profilers into a run."""
