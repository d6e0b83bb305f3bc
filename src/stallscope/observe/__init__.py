"""Samplers that observe a server from outside, one for each data source."""
