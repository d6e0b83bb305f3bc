import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.errors import InputError
from stallscope.run.manifest import Ending
from stallscope.run.reader import read_run
from stallscope.run.tables import Chunk, Metric, Outcome
from stallscope.run.writer import RunWriter
from support import manifest


def write(path, batches, close=True):
    writer = RunWriter(path, manifest())
    for batch in batches:
        for row in batch:
            writer.emit(row)
        writer.flush()
    if close:
        writer.close(Ending.COMPLETE)
    return path


whole = st.integers(-(2**63), 2**63 - 1)
metrics = st.builds(Metric, whole, whole, st.text(), st.floats(allow_nan=False))


@given(batches=st.lists(st.lists(metrics, max_size=4), max_size=4))
def test_rows_come_back_as_written(tmp_path_factory, batches):
    run = read_run(write(tmp_path_factory.mktemp("run"), batches))
    assert run.rows(Metric) == [row for batch in batches for row in batch]
    assert not run.damaged


def test_a_table_cut_at_any_byte_gives_its_whole_batches(tmp_path):
    rows = [Chunk(0, time_ns, 1) for time_ns in range(6)]
    file = write(tmp_path / "run", [rows[:2], rows[2:4], rows[4:]]) / "chunks.arrows"
    stored, lengths = file.read_bytes(), set()
    for size in range(0, len(stored), 7):
        file.write_bytes(stored[:size])
        run = read_run(file.parent)
        kept = run.rows(Chunk)
        assert kept == rows[: len(kept)]
        assert run.damaged == ("chunks",)
        lengths.add(len(kept))
    assert lengths == {0, 2, 4}


def test_a_changed_table_is_not_believed(tmp_path):
    file = write(tmp_path / "run", [[Chunk(0, 1, 1), Outcome(0, 2)]]) / "chunks.arrows"
    file.write_bytes(file.read_bytes()[:-1] + b"\x07")
    run = read_run(file.parent)
    assert (run.damaged, run.rows(Chunk), run.rows(Outcome)) == (("chunks",), [], [Outcome(0, 2)])


def test_a_run_that_was_never_closed_says_so(tmp_path):
    run = read_run(write(tmp_path / "run", [[Chunk(0, 1, 1)]], close=False))
    assert run.manifest.ending is Ending.RECORDER_GONE
    assert run.rows(Chunk) == [Chunk(0, 1, 1)]


def test_a_failed_write_is_recorded_and_keeps_what_came_before(tmp_path):
    writer = RunWriter(tmp_path / "run", manifest())
    writer.emit(Chunk(0, 1, 1))
    writer.flush()
    (writer.path / "outcomes.arrows").mkdir()
    writer.emit(Outcome(0, 2))
    writer.close(Ending.COMPLETE)
    run = read_run(writer.path)
    assert run.manifest.ending is Ending.WRITE_FAILED
    assert run.rows(Chunk) == [Chunk(0, 1, 1)]


def test_a_directory_in_use_is_left_alone(tmp_path):
    path = write(tmp_path / "run", [[Chunk(0, 1, 1)]])
    before = {file: file.read_bytes() for file in path.iterdir()}
    with pytest.raises(InputError, match="never overwritten"):
        RunWriter(path, manifest())
    assert {file: file.read_bytes() for file in path.iterdir()} == before


def test_missing_columns_take_their_default_and_new_ones_are_ignored(tmp_path):
    path = write(tmp_path / "run", [])
    table = pa.table({"end_ns": [5], "request": [1], "from_the_future": ["x"]})
    with pa.ipc.new_stream(path / "outcomes.arrows", table.schema) as stream:
        stream.write(table)
    assert read_run(path).rows(Outcome) == [Outcome(request=1, end_ns=5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"format_version": 99}), "upgrade stallscope"),
        (json.dumps({"format_version": 1}), "missing required field"),
        ("{", "not a stallscope manifest"),
        ('{"x":' + "[" * 100_000, "not a stallscope manifest"),
        (" " * 5_000_000, "over the limit"),
    ],
    ids=["newer", "incomplete", "cut", "nested", "huge"],
)
def test_a_bad_manifest_is_named(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_run(tmp_path)
