"""A real SGLang 1.0.1 on a CPU, in its overlap loop, with four streams and 224 tokens of cache."""

from dataclasses import replace

import pytest

from stallscope.diagnosis.load.analysis import Analysis
from stallscope.run.probe_tables import Handover, Preemption, Sequence, Step
from stallscope.run.reader import read_run
from stallscope.timeline.steps.members import read_sequences
from support import causes, checked, unpack


@pytest.fixture
def run(tmp_path):
    return read_run(unpack("sglang-cpu-small-kv", tmp_path))


def test_a_queue_for_tokens_that_are_only_set_aside_is_the_caches(run):
    assert not run.rows(Preemption)
    assert min(step.kv_usage for step in run.rows(Step) if step.lacked_kv) < 0.5
    diagnosis = checked(Analysis(run, "run").diagnose())
    assert causes(diagnosis) == ["kv-preemption"]
    assert not any("engine steps" in line for line in diagnosis.not_seen)
    (remedy,) = diagnosis.remedies
    assert remedy.changes[0].flags[0] == "--max-total-tokens"


def test_a_sequence_arrives_when_the_front_end_hands_it_over(run):
    late_ns = [
        told.arrived_ns - known.arrived_ns
        for told, known in zip(run.rows(Sequence), read_sequences(run), strict=True)
    ]
    assert min(late_ns) >= 0 and max(late_ns) > 10**8


def test_a_choice_takes_the_id_of_its_request(run):
    table = run.tables[Handover]
    table = table.set_column(
        table.column_names.index("request"), "request", table["request"].take([0] * len(table))
    )
    renamed = read_sequences(replace(run, tables=run.tables | {Handover: table}))
    assert {row.name for row in renamed[1:]} == {run.rows(Handover)[0].request}
