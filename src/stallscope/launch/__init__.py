"""Starts the user's server command, and cleans up its processes and files afterwards."""
