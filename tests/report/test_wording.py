"""Counts are written out: `1 request` and `2 requests`."""

import ast
import re
from pathlib import Path

import pytest

import stallscope
from stallscope.units import counted

BRACKETED_PLURAL = re.compile(r"[A-Za-z]\((s|es|ies)\)(?![?*])")


def test_no_text_in_the_source_has_a_bracketed_plural():
    found = [
        f"{file}:{node.lineno}"
        for file in Path(stallscope.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and BRACKETED_PLURAL.search(str(node.value))
    ]
    assert found == []


@pytest.mark.parametrize(
    ("count", "noun", "text"),
    [
        (0, "time", "0 times"),
        (1.2, "request", "1 request"),
        (1200, "launch", "1,200 launches"),
        (2, "process", "2 processes"),
    ],
)
def test_a_noun_agrees_with_its_count(count, noun, text):
    assert counted(count, noun) == text
