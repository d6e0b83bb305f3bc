"""Builds the one `Document` of each kind of result. It knows no output format."""
