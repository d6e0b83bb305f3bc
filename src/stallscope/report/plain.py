"""Escapes text that came from a server, a process or a file."""


def printable(text: str) -> str:
    """Control characters could move a terminal's cursor, recolour it, or reorder a page's text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
