"""Plain text: escapes what came from a server, a process or a file, and shortens what is long."""

import re

_ELLIPSIS = "..."
_LONGEST_WORD = 60
# What stands in backticks is a command, and counts as one word.
_WORD = re.compile(r"(?:`[^`]*`|\S)+")


def printable(text: str) -> str:
    """Control characters could move a terminal's cursor, recolour it, or reorder a page's text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def shorten(text: str, characters: int) -> str:
    """Long names lose their middle. Then it ends after a sentence, or else after a word."""
    if len(text := printable(text)) <= characters:
        return text
    room, kept, sentences = characters - len(_ELLIPSIS) - 1, "", ""
    for word in words_of(text):
        name = word if word.count("`") > 1 else _without_middle(word, min(room, _LONGEST_WORD))
        if len(longer := f"{kept} {name}".lstrip()) > room:
            return f"{sentences if 2 * len(sentences) > room else kept} {_ELLIPSIS}".lstrip()
        kept = longer
        sentences = kept if word.endswith(".") else sentences
    return kept


def _without_middle(word: str, characters: int) -> str:
    if len(word) <= characters:
        return word
    end = (characters - len(_ELLIPSIS)) // 2
    return word[:end] + _ELLIPSIS + word[-end:]
