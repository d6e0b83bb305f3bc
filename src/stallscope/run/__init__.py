"""The record of a run: its manifest, its tables, and how they are written and read."""
