"""Ranks the candidate causes, and puts each command's result together."""
