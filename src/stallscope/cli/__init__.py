"""Argument parsing and exit statuses."""
