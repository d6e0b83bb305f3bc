"""Writes any `Document` to a terminal, as HTML or as Markdown. It knows no kind of result."""
