"""Samplers that watch a server from outside it, one for each source."""
