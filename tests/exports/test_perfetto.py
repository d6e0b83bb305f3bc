"""Traces of real recordings, as Perfetto's own trace processor reads them."""

import pytest

from perfetto_ui import Perfetto
from stallscope import export, tables
from support import unpack

PROBLEMS = "select name from stats where value > 0 and severity != 'info'"


@pytest.fixture
def opened(browser, tmp_path):
    def of(name, inner=""):
        run = unpack(name, tmp_path) / inner
        export(run, "perfetto", out="trace.json.gz")
        trace = Perfetto(browser, tmp_path / "trace.json.gz")
        assert trace.rows(PROBLEMS) == []
        return (
            tables(run),
            trace,
            dict(trace.rows("select category, count() from slice group by 1")),
        )

    yield of
    for context in browser.contexts:
        context.close()


def test_requests_steps_threads_and_kernels_are_on_one_clock(opened):
    stored, trace, counts = opened("h100-8b-long-prompts-kernels")
    for kind in ("request", "step", "kernel", "chunk"):
        assert counts[kind] == len(stored[f"raw_{kind}s"])
    assert counts["call"] == len(stored["raw_cuda_calls"])
    firsts = {"request": "scheduled_ns", "step": "start_ns", "kernel": "start_ns"}
    firsts_ns = {k: min(stored[f"raw_{k}s"][column].to_pylist()) for k, column in firsts.items()}
    firsts_ns["call"] = min(stored["raw_cuda_calls"]["start_ns"].to_pylist())
    drawn_ns = dict(trace.rows("select category, min(ts) from slice group by 1"))
    shifts_ns = [first_ns - drawn_ns[kind] for kind, first_ns in firsts_ns.items()]
    assert max(shifts_ns) - min(shifts_ns) <= 2
    uncovered = """select max(abs(dur - (select sum(dur) from slice p where p.parent_id = r.id
        and p.category = 'phase'))) from slice r where category = 'request'"""
    assert trace.one(uncovered) <= 10
    assert trace.one("select count() from counter_track where name like '%EngineCor%running%'")


def test_a_profilers_trace_keeps_each_kernel_and_the_arrow_from_its_launch(opened):
    stored, trace, counts = opened("traces-h200", "0.5b-eager")
    assert counts["kernel"] == len(stored["raw_kernels"]) == trace.one("select count() from flow")
    assert counts["idle"] > 1000
