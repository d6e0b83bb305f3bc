"""Real runs of format version 1, one of each kind, which every later version must open whole.

The archive is never packed again. A new format gets an archive and a test of its own.
"""

import hashlib
import json
import shutil

import msgspec
import pyarrow.ipc
import pytest

from stallscope import InputError, analyse, compare, export, tables
from stallscope.tuning.tables import read_table
from support import RECORDINGS, causes, stallscope, unpack

KINDS = ("bench", "diagnose", "experiment", "explain", "probed", "trace", "tune", "watch")


@pytest.fixture
def runs(tmp_path):
    return unpack("format-1", tmp_path)


def test_the_archive_is_the_original():
    digest = hashlib.sha256((RECORDINGS / "format-1.tar.xz").read_bytes()).hexdigest()
    assert digest == "cc4c5734df0c06a6980b0c13c2d8a0e0ec3d1d09910c1bcd7817c397f13aa353"


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_and_stays_as_it_was(kind, runs):
    before = {file: file.read_bytes() for file in (runs / kind).rglob("*") if file.is_file()}
    analyse(runs / kind, out="page")
    assert export(runs / kind, "markdown", out="summary.md").warnings == ()
    assert before == {file: file.read_bytes() for file in before}


@pytest.mark.parametrize("kind", ["bench", "diagnose", "probed", "trace", "watch"])
def test_every_stored_value_is_read(kind, runs):
    read, files = tables(runs / kind), list((runs / kind).rglob("*.arrows"))
    assert files
    for file in files:
        stored = pyarrow.ipc.open_stream(file.read_bytes()).read_all()
        if stored.num_rows:
            assert read[f"raw_{file.stem}"].select(stored.column_names).to_pylist() == (
                stored.to_pylist()
            )


def test_the_results_hold(runs):
    diagnosis = analyse(runs / "diagnose", html=False)
    (stage,) = diagnosis.stages
    assert (stage.requests.ok, stage.output_tokens) == (9, 144)
    assert stage.e2e_ms.mean == pytest.approx(1879.0165)
    assert causes(diagnosis) == causes(analyse(runs / "watch", html=False)) == ["queueing"]
    assert causes(analyse(runs / "probed", html=False))[0] == "kv-preemption"
    assert "368 output tokens" in analyse(runs / "explain", html=False).verdict
    assert analyse(runs / "experiment", html=False).variants[1].correctness.status == "passed"
    assert compare(runs / "experiment/0-baseline/short", runs / "experiment/1-slots/short").verdict


def test_a_history_opens_whole(tmp_path):
    run = unpack("format-1-history", tmp_path) / "history"
    result = analyse(run, html=False)
    assert (len(result.incidents), len(result.events), result.cut_short) == (22, 7, False)
    assert [one.name for one in result.replicas] == ["llama-0", "vllm-0"]
    assert result.stages[0].requests.ok == 2329


def test_a_tuning_table_is_read_whole(runs):
    stored = json.loads((runs / "tune/table.json").read_text())
    read = json.loads(msgspec.json.encode(read_table(runs / "tune")))
    assert (read["target"], read["table"]) == (stored["target"], stored["table"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_newer_format_is_refused(kind, runs):
    (runs / kind / "manifest.json").write_text('{"format_version": 1000, "command": {"new": 1}}')
    for opening in (analyse, tables, lambda run: compare(run, run)):
        with pytest.raises(InputError, match=r"format version 1000.*upgrade stallscope"):
            opening(runs / kind)


def test_the_command_line_says_so_with_status_2(runs):
    manifest = runs / "watch/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 1000}))
    done = stallscope("report", runs / "watch")
    assert (done.returncode, done.stderr.count("upgrade stallscope")) == (2, 1)


def test_a_watchs_summary_is_read_once_its_segments_are_gone(runs):
    whole = analyse(runs / "watch", html=False)
    shutil.rmtree(runs / "watch/segments")
    summed = analyse(runs / "watch", html=False)
    assert [f.lost_seconds for f in summed.findings] == pytest.approx(
        [f.lost_seconds for f in whole.findings]
    )
    assert (causes(summed), summed.findings[0].gain_source) == (["queueing"], "assumed")
    assert "cpu-quota" in {one.cause for one in summed.ruled_out}
