"""Starts the user's server command, and sees to it that nothing is left of it afterwards."""
