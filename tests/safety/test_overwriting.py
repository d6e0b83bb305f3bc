"""No command takes a user's file away."""

from pathlib import Path
from shutil import copytree

import pytest

from stallscope import InputError, analyse, compare, export, tune_table
from support import stallscope, unpack, warns

MINE = "my own notes\n"
WRITERS = {
    "report": lambda run: analyse(run, out="out"),
    "compare": lambda run: compare(run, copytree(run, "b", dirs_exist_ok=True), out="out"),
    "tune table": lambda run: tune_table("sweep.csv", out="out"),
}


@pytest.fixture
def run(tmp_path):
    Path("out").mkdir()
    Path("sweep.csv").write_text("tokens,block_m,time_us\n1,16,10\n1,32,12\n")
    return unpack("format-1", tmp_path) / "diagnose"


def contents(folder):
    return {file.name: file.read_text() for file in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("writer", "name"),
    [*((writer, "report.html") for writer in WRITERS), ("compare", "report.md")],
)
def test_a_file_with_a_pages_name_stops_all_writing(run, writer, name):
    Path("out", name).write_text(MINE)
    with pytest.raises(InputError, match="already exists"):
        WRITERS[writer](run)
    assert contents("out") == {name: MINE}


@pytest.mark.parametrize("name", ["report.html", "report.md"])
def test_our_page_is_replaced_until_it_is_edited(run, name):
    WRITERS["tune table"](run)
    first = contents("out")
    WRITERS["compare"](run)
    assert contents("out").keys() == first.keys() and contents("out")[name] != first[name]
    Path("out", name).write_text(MINE + first[name])
    with pytest.raises(InputError, match=name):
        WRITERS["compare"](run)


def test_roofline_leaves_a_page_alone():
    model = '{"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64,'
    Path("config.json").write_text(model + '"num_hidden_layers": 1, "num_attention_heads": 1}')
    Path("report.html").write_text(MINE)
    done = stallscope("roofline", "config.json", "--bandwidth-gbs", 100, "--out", ".")
    assert (done.returncode, "already exists" in done.stderr) == (2, True)
    assert Path("report.html").read_text() == MINE and not Path("roofline.json").exists()


def test_a_runs_page_is_replaced_by_that_run_alone(run, monkeypatch):
    (run / "report.html").write_text(MINE)
    assert warns(analyse(run), "report.html.old-1")
    assert (run / "report.html.old-1").read_text() == MINE
    monkeypatch.chdir(run)
    assert not warns(analyse(run, out="."), ".old-")
    with pytest.raises(InputError, match="already exists"):
        analyse(run.with_name("bench"), out=run)


@pytest.mark.parametrize("form", ["vllm", "markdown", "otlp", "perfetto"])
def test_an_export_replaces_only_itself_or_an_empty_file(run, form):
    file = Path("out/export.gz")
    file.touch()
    export(run, form, out=file)
    assert export(run, form, out=file).warnings == () and file.stat().st_size
    file.write_text(MINE)
    with pytest.raises(InputError, match="already exists"):
        export(run, form, out=file)
    assert contents("out") == {file.name: MINE}


@pytest.mark.parametrize("form", ["markdown", "csv", "parquet"])
def test_an_edited_export_in_the_run_is_set_aside(run, form):
    file = Path(export(run, form).files[0])
    exported = file.read_bytes()
    file.write_text(MINE)
    (warning,) = export(run, form).warnings
    assert f"{file.name}.old-1" in warning and file.read_bytes() == exported
    assert Path(f"{file}.old-1").read_text() == MINE
