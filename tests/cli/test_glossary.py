"""The glossary, the docs and the causes in the source keep in step, and findings point to them."""

import ast
import io
import re
from pathlib import Path

import msgspec
import pytest
from rich.console import Console

import stallscope
from stallscope.diagnosis.results import Finding
from stallscope.diagnosis.trace.results import TraceFinding
from stallscope.report import glossary
from stallscope.report.render import terminal
from stallscope.report.results.any_result import document_of
from support import unpack

ROOT = Path(__file__).parents[2]
_TAKES_A_CAUSE = re.compile(r"Suspect|Charge|RuledOut|\w*Finding|_finding|_paused")
_ID = re.compile(r"[a-z]+(-[a-z]+)*")


def naming(node):
    """The places where the source gives a cause its id."""
    if isinstance(node, ast.Call) and _TAKES_A_CAUSE.fullmatch(getattr(node.func, "id", "")):
        strings = [given for given in node.args[:2] if isinstance(given, ast.Constant)]
        return [*strings[:1], *(k.value for k in node.keywords if k.arg == "cause")]
    if isinstance(node, ast.Assign) and re.search(r"\bcause\b", ast.unparse(node.targets[0])):
        return getattr(node.value, "elts", [node.value])
    return []


def causes_in_source():
    packages = (ROOT / "src/stallscope" / name for name in ("causes", "diagnosis"))
    for file in (file for package in packages for file in package.rglob("*.py")):
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        values = (n.value for node in nodes for n in naming(node) if isinstance(n, ast.Constant))
        yield from (value for value in values if isinstance(value, str) and _ID.fullmatch(value))


def test_the_glossary_has_the_causes_of_the_source():
    assert {*causes_in_source(), "unexplained"} == glossary.EXPLANATIONS.keys()


def test_each_cause_has_a_section_that_begins_with_its_explanation():
    page = (ROOT / "docs/causes.md").read_text(encoding="utf-8")
    sections = re.findall(r"^### ([a-z-]+)\n\n(.*?)\n\n", page, re.MULTILINE | re.DOTALL)
    assert {cause: " ".join(text.split()) for cause, text in sections} == glossary.EXPLANATIONS


def shown(result):
    console = Console(file=io.StringIO(), width=200)
    terminal.show(document_of(result), console)
    return console.file.getvalue()


def test_a_diagnosis_points_to_the_docs_and_explains_offline(tmp_path):
    result = stallscope.analyse(unpack("llama-quota", tmp_path), html=False)
    assert msgspec.to_builtins(result)["findings"][0]["docs"] == "docs/causes.md#cpu-quota"
    text = shown(result)
    assert f"{glossary.explanation('cpu-quota')} See docs/causes.md#cpu-quota\n" in text
    assert text.isascii() and "\\" not in text


def test_a_start_up_finding_does_too():
    result = stallscope.explain([ROOT / "tests/startup/logs/vllm-gpu-graph.txt.gz"], html=False)
    text = shown(result)
    assert result.startup.findings and text.isascii()
    for finding in result.startup.findings:
        assert finding.docs == f"docs/causes.md#{finding.cause}" and finding.docs in text


@pytest.mark.parametrize("kind", [Finding, TraceFinding])
def test_a_finding_that_was_stored_without_the_key_gains_it(kind):
    stored = {f.name: f.type() for f in msgspec.structs.fields(kind) if f.required}
    finding = msgspec.json.decode(msgspec.json.encode(stored | {"cause": "host-sync"}), type=kind)
    assert finding.docs == "docs/causes.md#host-sync"
