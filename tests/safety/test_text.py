"""Every name in a real recording is made hostile, and must stay text in every output."""

import csv
import io
import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from stallscope.cli.main import app
from support import unpack

HOSTILE = '=cmd|"x"!A1 </script><img src=x>[a](http://b) [bold]\x1b]0;t\x07\x9b2J\u202e\n# '
CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202e]")
COLUMNS = {"name", "next_name", "blocked_in", "library", "frames", "wchan", "reason", "class_name"}
KEYS = {"model", "models", "version", "gpus", "cpu_model", "name", "reason"}
# Their names are our own vocabulary.
OURS = ("metrics", "engine_settings")


def spoiled(value, named=False):
    if isinstance(value, dict):
        return {key: spoiled(item, key in KEYS) for key, item in value.items()}
    if isinstance(value, list):
        return [spoiled(item, named) for item in value]
    return HOSTILE + value if named and isinstance(value, str) else value


def spoil(run):
    manifest = json.loads((run / "manifest.json").read_text())
    (run / "manifest.json").write_text(json.dumps(spoiled(manifest) | {"tables": {}}))
    for file in (file for file in run.glob("*.arrows") if file.stem not in OURS):
        table = pa.ipc.open_stream(file.read_bytes()).read_all()
        for name in COLUMNS & set(table.column_names):
            texts = [text and HOSTILE + text for text in table[name].to_pylist()]
            field = table.field(name)
            table = table.set_column(table.column_names.index(name), field, [texts])
        with pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table)


def printed(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    assert not CONTROLS.search(done.output)
    return done.stdout


def check_markdown(text):
    assert "src=x" in text
    html = MarkdownIt("commonmark").enable("table").render(text)
    assert not re.search(r"<img|</script|href=\"http://b|<h1>[^<]*(Qwen|llama)", html)


@pytest.mark.parametrize("name", ["h100-8b-long-prompts-kernels", "llama-neighbour"])
def test_no_output_is_steered(name, tmp_path):
    run = unpack(name, tmp_path)
    spoil(run)
    assert "<img src=x>[a](http://b) [bold]" in printed("report", run)
    assert json.loads(printed("report", run, "--json", "--no-html"))["model"].startswith(HOSTILE)
    page = (run / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page and "<img src=x" not in page
    assert not CONTROLS.search(page)
    check_markdown(printed("export", run, "--format", "markdown", "--out", "-"))
    printed("export", run, "--format", "csv", "--out", "tables")
    texts = [file.read_text() for file in Path("tables").iterdir()]
    cells = {cell for text in texts for row in csv.reader(io.StringIO(text)) for cell in row}
    assert any("cmd|" in cell for cell in cells)
    assert not [cell for cell in cells if cell.startswith("=") or CONTROLS.search(cell)]
