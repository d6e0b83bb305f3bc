"""Help, its examples, and completion in real shells."""

import dataclasses
import inspect
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import stallscope
from needs import require
from stallscope import Load
from stallscope.cli import load_options
from stallscope.cli.examples import EXAMPLES
from stallscope.cli.main import app
from stallscope.cli.schemas import OUTPUTS

ROOT = get_command(app)


def names(command=ROOT, path=""):
    yield path
    for name, sub in getattr(command, "commands", {}).items():
        yield from names(sub, f"{path} {name}".strip())


@pytest.mark.parametrize("name", list(names()))
def test_help_is_plain_and_ends_with_examples(name):
    shown = CliRunner().invoke(app, [*name.split(), "--help"], prog_name="stallscope")
    assert shown.exit_code == 0
    assert shown.output.isascii() and "\x1b" not in shown.output
    assert shown.output.endswith(f"  {EXAMPLES[name][-1]}\n")


@pytest.mark.parametrize("example", [e for some in EXAMPLES.values() for e in some])
def test_an_example_names_a_command_and_only_its_options(example):
    words, command = shlex.split(example.partition(" -- ")[0])[1:], ROOT
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0) if words[0] in command.commands else "search"]
    known = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
    assert {word for word in words if word.startswith("--")} <= known


def test_each_command_that_prints_json_has_a_schema():
    assert set(names()) - {"", "lab", "schema", "tune search"} == set(OUTPUTS)


def test_help_shows_the_loads_real_defaults():
    shown = {each.name: each.annotation.__metadata__[0].show_default for each in load_options.LOAD}
    assert set(shown) == {field.name for field in dataclasses.fields(Load)}
    for field in dataclasses.fields(Load):
        default = shown[field.name]
        if isinstance(field.default, bool):
            assert bool(default) == field.default
        elif field.default is not None:
            assert default is not False and type(field.default)(default) == field.default


def completed(shell, script):
    require(shell)
    Path("prompts.jsonl").touch()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HOME": str(Path.cwd())}
    done = subprocess.run([shell, "-c", script], env=environment, capture_output=True, text=True)
    return [line.split("\t")[0] for line in done.stdout.splitlines()]


def test_bash_completes_an_option_and_leaves_paths_to_readline():
    script = """eval "$(_STALLSCOPE_COMPLETE=source_bash stallscope)"
    COMP_WORDS=(stallscope bench URL --conc) COMP_CWORD=3
    _stallscope_completion stallscope; echo "${COMPREPLY[@]}"; complete -p stallscope"""
    option, rule = completed("bash", script)
    assert option == "--concurrency" and "-o default" in rule


def test_fish_completes_a_path():
    script = """_STALLSCOPE_COMPLETE=source_fish stallscope | source
    complete -C 'stallscope bench URL --dataset pro'"""
    assert completed("fish", script) == ["prompts.jsonl"]


@pytest.mark.parametrize(
    ("name", "function"),
    {
        **{name: name for name in ("bench", "diagnose", "watch", "explain", "trace", "roofline")},
        **{name: name for name in ("storage", "export", "compare", "experiment")},
        "report": "analyse",
        "tune search": "tune",
        "tune table": "tune_table",
        "tune validate": "validate_table",
    }.items(),
)
def test_every_option_of_a_command_fits_its_function(name, function, monkeypatch):
    signature, command, words = inspect.signature(getattr(stallscope, function)), ROOT, name.split()

    def called(*arguments, **keywords):
        signature.bind(*arguments, **keywords)
        raise stallscope.InputError("it was called")

    for word in words:
        command = command.commands[word]
    values = {"header": "A: b", "api_key_env": "PATH", "fail_on": "slower"}
    of_load = {field.name for field in dataclasses.fields(Load) if "load" in signature.parameters}
    for each in command.params:
        if each.param_type_name == "argument":
            words += ["x"] * (each.name != "launch")
        elif not each.is_flag and each.name not in of_load:
            words += [each.opts[0], values.get(each.name, "1")]
    words += ["--", "server"] * any(each.name == "launch" for each in command.params)
    monkeypatch.setitem(vars(stallscope), function, called)
    monkeypatch.setattr(sys, "argv", words)
    assert "it was called" in CliRunner().invoke(app, words).stderr
