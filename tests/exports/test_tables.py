import csv
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from stallscope import InputError, analyse, export, tables
from support import stallscope, stallscope_json, unpack


@pytest.fixture
def run(tmp_path):
    return unpack("llama-neighbour", tmp_path)


def total(table, prefix):
    return np.sum([table[name] for name in table.column_names if name.startswith(prefix)], axis=0)


@pytest.mark.parametrize("name", ["llama-neighbour", "h100-0.5b-small-kv"])
def test_the_requests_add_up_to_the_result(name, tmp_path):
    run = unpack(name, tmp_path)
    result, requests = analyse(run, html=False), tables(run)["requests"]
    assert np.mean(requests["e2e_ms"]) == pytest.approx(result.stages[0].e2e_ms.mean, rel=1e-4)
    assert total(requests, "phase_") == pytest.approx(requests["e2e_ms"].to_numpy(), rel=1e-4)
    assert total(requests, "state_") == pytest.approx(requests["e2e_ms"].to_numpy(), rel=1e-4)
    budget_s = sum(line.seconds for line in result.budget)
    assert total(requests, "state_").sum() / 1000 == pytest.approx(budget_s, rel=1e-3)


def test_a_steps_states_add_up(tmp_path):
    steps = tables(unpack("h100-0.5b-small-kv", tmp_path))["steps"]
    assert total(steps, "state_") == pytest.approx(steps["step_ms"].to_numpy(), abs=1e-3)


def test_files_hold_the_tables(run):
    expected = tables(run)
    for file in map(Path, stallscope_json("export", run, "-f", "parquet", "--out", "p")["files"]):
        assert pyarrow.parquet.read_table(file).equals(expected.pop(file.stem))
    assert not expected
    export(run, "csv")
    (finding,) = csv.DictReader((run / "exports/csv/findings.csv").read_text().splitlines())
    assert finding["cause"] == "cpu-contention"
    assert float(finding["lost_share"]) == analyse(run, html=False).findings[0].lost_share


@pytest.mark.parametrize(
    ("name", "inner", "table"),
    [
        ("watch", "quota", "history"),
        ("traces-h200", "8b-graph", "raw_kernels"),
        ("tuning-h200", "whole", "summary"),
    ],
)
def test_other_kinds_of_run_have_tables_and_a_summary(name, inner, table, tmp_path):
    run = unpack(name, tmp_path) / inner
    assert tables(run)[table].num_rows
    export(run, "markdown", out="summary.md")
    assert "Analysed with: stallscope" in Path("summary.md").read_text()
    with pytest.raises(InputError, match="has no requests of its own"):
        export(run, "otlp")


def test_a_summary_has_the_verdict_the_finding_and_the_conditions(run):
    text = stallscope("export", run, "--format", "markdown", "--out", "-").stdout
    assert analyse(run, html=False).verdict in text
    assert "1. cpu-contention" in text and "Server: llama.cpp" in text


@pytest.mark.parametrize("name", ["manifest.json", "chunks.arrows", "steps.arrows"])
def test_no_export_takes_the_place_of_a_runs_file(name, run):
    before = {file: file.read_bytes() for file in run.iterdir()}
    with pytest.raises(InputError, match="may be a file of the run"):
        export(run, "markdown", out=run / name)
    assert {file: file.read_bytes() for file in run.iterdir()} == before


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(unpack("h100-0.5b-small-kv", tmp_path))])
    runpy.run_path(Path(__file__).parents[2] / "examples/explore.py")
    printed = capsys.readouterr().out
    assert "kv-preemption" in printed and "preempted" in printed
    assert Path("trace.json.gz").stat().st_size
