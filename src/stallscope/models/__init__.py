"""Reads the shape of a model from its config and its headers, never from its weights."""
