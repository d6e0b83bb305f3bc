"""Kept apart, since a checkout on PYTHONPATH has no package metadata."""

VERSION = "0.1.0"
