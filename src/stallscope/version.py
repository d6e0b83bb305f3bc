"""Kept apart, since a checkout on PYTHONPATH has no package metadata."""

__version__ = "0.1.0"
