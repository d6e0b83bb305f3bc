"""Reads the user's own prompts, request bodies and traces."""
