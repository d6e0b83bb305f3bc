"""Each cause stands in one file, the manual is made from those, and findings point to it."""

import io
import re
from pathlib import Path

import msgspec
import pytest
from causes_page import page
from rich.console import Console

import stallscope
from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.results import Finding
from stallscope.diagnosis.trace.results import TraceFinding
from stallscope.report.render import terminal
from stallscope.report.results.any_result import document_of
from stallscope.timeline.state import State
from support import unpack

ROOT = Path(__file__).parents[2]


SOURCE = ROOT / "src/stallscope"


def test_the_page_is_as_make_docs_writes_it():
    assert (ROOT / "docs/causes.md").read_text(encoding="utf-8") == page()


@pytest.mark.parametrize("cause", CAUSES)
def test_an_id_is_spelled_in_its_own_file_and_at_most_as_a_state(cause):
    files = (file for file in SOURCE.rglob("*") if file.suffix in (".py", ".html", ".js"))
    spelling = {
        file.relative_to(SOURCE).as_posix()
        for file in files
        if re.search(rf"(?<![\w-]){cause}(?![\w-])", file.read_text(encoding="utf-8"))
    }
    outside_the_lab = {file for file in spelling if not file.startswith("lab/")}
    # A renderer may not import the states, so the palette spells those that it colours.
    as_a_state = {"timeline/state.py", "report/render/palette.py"} if cause in set(State) else set()
    assert outside_the_lab - as_a_state == {f"causes/{cause.replace('-', '_')}.py"}


def test_no_state_has_two_causes():
    states = [state for cause in CAUSES.values() for state in cause.states]
    assert len(states) == len(set(states))


def shown(result):
    console = Console(file=io.StringIO(), width=200)
    terminal.show(document_of(result), console)
    return console.file.getvalue()


def test_a_diagnosis_points_to_the_docs_and_explains_offline(tmp_path):
    result = stallscope.analyse(unpack("llama-quota", tmp_path), html=False)
    assert msgspec.to_builtins(result)["findings"][0]["docs"] == "docs/causes.md#cpu-quota"
    text = shown(result)
    assert CAUSES["cpu-quota"].summary in " ".join(text.split())
    installed = re.search(r"(\S+)#cpu-quota", text)[1]
    assert "## cpu-quota" in Path(installed).read_text(encoding="utf-8")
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
