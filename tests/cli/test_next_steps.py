"""The commands that a result names can be pasted into a shell, and do what it says."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from load.test_endpoints import DOCUMENTS
from msgspec.structs import replace
from report.test_screen import rows
from typer.main import get_command
from typer.testing import CliRunner

from stallscope.cli.main import app
from stallscope.run.reader import read_run
from support import unpack

ODD = "-my run's $HOME"


@pytest.fixture
def run(monkeypatch):
    def printed(*words, status=0):
        monkeypatch.setattr(sys, "argv", words := list(map(str, words)))
        done = CliRunner().invoke(app, words, prog_name="stallscope", catch_exceptions=False)
        assert done.exit_code == status, done.output
        assert rows(done.output) < 35 or {"--verbose", "--help"} & set(words)
        return done.stdout

    return printed


def named(text):
    return [shlex.split(line) for line in re.findall(r"(?m)^   stallscope (.*)$", text)]


@pytest.mark.parametrize(
    "load",
    [
        "--concurrency 1,2 --requests 2 --input-tokens 5-9 --seed 0 --slo e2e=90s --slo-share 0.5",
        "--rate 50 --concurrency 1 --arrival bursty --requests 2 --duration 10 --turns 2 "
        """--prefix-tokens 8 --cache cold --extra-body '{"temperature": 0.5}'""",
        "--requests 1 --no-stream --images 2 --image-size 16x8",
    ],
)
def test_bench_names_a_diagnosis_of_the_same_load_without_the_key(run, mock, monkeypatch, load):
    monkeypatch.setenv("STALLSCOPE_API_KEY", "hush-hush")
    mock.document = lambda body: DOCUMENTS["chat"]
    options = [*shlex.split(load), "--output-tokens", 2, "-H", "X-Key: hush-hush"]
    text = run("bench", mock.url, *options, f"--out={ODD}", "--no-html")
    (again,) = named(text)
    assert again[0] == "diagnose" and "hush" not in text
    run(*again, "--out", "again", "--no-trials", "--no-html")
    first, second = (read_run(Path(name)).manifest.workload for name in (ODD, "again"))
    assert replace(second, warmup=0, request_tag=first.request_tag) == first


def test_a_load_that_the_run_does_not_hold_is_not_guessed(run, mock):
    Path("prompts.txt").write_text("one\ntwo\n")
    text = run("bench", mock.url, "--dataset", "prompts.txt", "--out", "run", "--no-html")
    assert named(text) == [["report", "run"]]


def test_a_finding_names_a_second_run_and_its_comparison(run):
    unpack("llama-quota", Path()).rename(ODD)
    text = run("report", f"./{ODD}")
    again, compare = named(text)
    assert (again[0], again[-2:]) == ("diagnose", ["--out", compare[-1]])
    unpack("llama-healthy", Path()).rename(compare[-1])
    assert "Request, ms" in run(*compare)
    assert named(run("report", f"./{ODD}"))[1][-1] == f"{compare[-1]}2"
    assert text.endswith(f"Page: {ODD}/report.html\nRun: {ODD}\n")
    whole = run(*shlex.split(re.search(r"(?m)^More.*?: stallscope (.*)$", text)[1]))
    assert "Ruled out" in whole and "Ruled out" not in text


def test_a_healthy_server_leads_to_its_capacity_and_a_check_of_that(run):
    (capacity,) = named(run("report", unpack("llama-healthy", Path()), "--no-html"))
    (within_limits,) = named(run(*capacity, "--no-html"))
    (check,) = named(run(*within_limits, "--no-html"))
    assert [capacity[0], within_limits[0], check[0]] == ["predict", "predict", "bench"]
    assert check[-2:] == within_limits[-2:] and "--rate" in check


def test_help_has_every_command_under_a_question_on_a_line_of_its_own(run):
    groups = re.findall(r"(?m)^.*\?\n((?:  .*\n)+)", run("--help"))
    listed = [line.split()[0] for group in groups for line in group.splitlines()]
    assert listed[0] == "diagnose"
    assert sorted(listed) == sorted(get_command(app).commands)
