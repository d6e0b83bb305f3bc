"""The manual's links and the source's pointers into it lead somewhere, and no page is a draft."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
POINTER = re.compile(r"(?<![\w/.-])docs/[\w-]+\.(?:md|json|png)(?:#[\w-]+)?")
PLACEHOLDER = re.compile(r"@@\w*@@|\b(?:TODO|TBD|FIXME|XXX)\b|^(?:<{7}|>{7}) ", re.M)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = [
        "".join(part.content for part in title.children)
        for opening, title in zip(tokens(page), tokens(page)[1:], strict=False)
        if opening.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    targets = [part.attrGet("href") or part.attrGet("src") for part in parts]
    return [target for target in targets if target and not urlsplit(target).scheme]


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@every_page
def test_every_link_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


@every_page
def test_no_page_holds_a_placeholder(page):
    assert PLACEHOLDER.findall(page.read_text(encoding="utf-8")) == []


def test_every_pointer_into_the_manual_resolves():
    files = [*PAGES, ROOT / "Makefile", ROOT / "pyproject.toml"]
    for folder in ("src", "tests", "benchmarks", "deploy", "examples"):
        found = (ROOT / folder).rglob("*")
        files += [file for file in found if file.is_file() and file.suffix not in (".pyc", ".xz")]
    pointers = {
        (str(file.relative_to(ROOT)), pointer)
        for file in files
        for pointer in POINTER.findall(file.read_text(encoding="utf-8", errors="replace"))
    }
    assert any(file.startswith("src") for file, _ in pointers)
    assert {each for each in pointers if not resolves(each[1], ROOT / "README.md")} == set()


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(MANUAL) - linked == set()


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `diagnose --prove`\n\n```sh\n# a comment\n```\n\n"
        "[a](#diagnose---prove) [b](#a-comment) [c](gone.md) ![d](gone.png) [e](page.md)\n"
    )
    broken = [link for link in links(page) if not resolves(link, page)]
    assert broken == ["#a-comment", "gone.md", "gone.png"]
