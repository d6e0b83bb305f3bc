"""Sentences as HTML: their code, and their pointers to the causes, whose text the page takes in."""

import re
from functools import cache
from importlib import resources

from markdown_it import MarkdownIt
from markupsafe import Markup, escape

from stallscope.report.plain import printable

_MARKED = re.compile(
    r"`(?P<code>[^`\n]+)`"
    r"|See docs/causes\.md#(?P<cause>[\w-]+)"
    # A line must not end within a flag or a date.
    r"|(?P<word>(?<![\w-])--?[a-z][\w-]*|\d{4}-\d\d-\d\dT[\d:]+Z)"
)
# The other pages of the manual are not installed, so a link to one would lead nowhere.
_LINK = re.compile(r"\[([^]]+)]\([^)]*\)")


class Prose:
    """Of one page, which ends with the `linked` causes."""

    def __init__(self) -> None:
        self.linked: dict[str, Markup] = {}

    def __call__(self, text: str) -> Markup:
        text, parts, end = printable_lines(text), [], 0
        for found in _MARKED.finditer(text):
            parts += [escape(text[end : found.start()]), self._marked(found)]
            end = found.end()
        return Markup().join([*parts, text[end:]])

    def link(self, name: str, text: str = "") -> Markup:
        """Only text, unless the name is a cause's."""
        if not (source := _causes().get(name)):
            return self(text or name)
        if name not in self.linked:
            plain = MarkdownIt("commonmark", {"html": False}).enable("table")
            self.linked[name] = Markup(plain.render(_LINK.sub(r"\1", source)))
        return Markup('<a href="#about-{}">{}</a>').format(name, text or name)

    def _marked(self, found: re.Match[str]) -> Markup:
        if code := found["code"]:
            return Markup("<code>{}</code>").format(code)
        if word := found["word"]:
            return Markup('<span class="word">{}</span>').format(word)
        known = found["cause"] in _causes()
        return self.link(found["cause"], f"More on {found['cause']}") if known else escape(found[0])


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


@cache
def _causes() -> dict[str, str]:
    """The sections of the manual's page, by their titles."""
    page = (resources.files("stallscope") / "docs" / "causes.md").read_text("utf-8")
    _, *parts = re.split(r"(?m)^## (.+)\n", page)
    return dict(zip(parts[::2], parts[1::2], strict=True))
