"""Keeps foreign text inert. Apart from `wording`, since that imports the whole analysis."""


def printable(text: str) -> str:
    """Text from a server or a process must not move the cursor or recolour the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
