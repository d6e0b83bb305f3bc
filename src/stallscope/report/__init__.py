"""Renders a result for the terminal and the browser."""
