"""Splits a run into its engines: replicas, data-parallel engines and ranks."""
