"""`stallscope_json` also holds each document that a test prints to its command's schema."""

import json
from pathlib import Path

import msgspec
import pytest
from jsonschema import Draft202012Validator

from stallscope import analyse
from support import stallscope, unpack

PUBLISHED = json.loads((Path(__file__).parents[2] / "docs/schema.json").read_text())


def keys(schema):
    return {name: kind.get("required") for name, kind in schema["$defs"].items()}


def test_the_published_schema_is_current():
    """If not: stallscope schema > docs/schema.json"""
    Draft202012Validator.check_schema(PUBLISHED)
    assert keys(json.loads(stallscope("schema").stdout)) == keys(PUBLISHED)


@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("h100-8b-long-prompts-kernels", ""),
        ("proof-h100", "first"),
        ("watch", "quota"),
        ("traces-h200", "8b-graph"),
        ("tuning-h200", "whole"),
    ],
)
def test_a_result_conforms_even_with_a_new_key_but_not_without_an_old_one(name, inner, tmp_path):
    result = json.loads(msgspec.json.encode(analyse(unpack(name, tmp_path) / inner, html=False)))
    validator = Draft202012Validator(PUBLISHED)
    validator.validate(result | {"later": 1})
    del result["warnings"]
    assert not validator.is_valid(result)
