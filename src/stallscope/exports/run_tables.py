"""Tables with a row for each request and each step, and the run's own tables."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stallscope.exports.request_phases import request_budgets_ms, run_ns, state_column
from stallscope.run.reader import Run
from stallscope.run.stored import Tables
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.steps.probed import ProbedSteps

Labels = dict[str, str | int]


def request_table(run: Run, sent: Requests, timeline: RequestTimeline | None) -> pa.Table:
    """Of the load. Only a request that succeeded has latencies, so means are the stages'."""
    load = sent.load()
    origin_s = timeline.requests.span_s[0] if timeline else load.scheduled_s.min(initial=np.inf)
    wall_ns = run_ns(run, load.scheduled_s) + run.manifest.wall_clock.offset_ns
    latencies_s = {
        "client_wait_ms": load.sent_s - load.scheduled_s,
        "ttft_ms": load.first_s - load.scheduled_s,
        "first_answer_ms": load.answer_s - load.scheduled_s,
        "tpot_ms": load.tpot_s,
        "longest_gap_ms": load.longest_gap_s,
        "e2e_ms": load.last_s - load.scheduled_s,
    }
    budgets_ms = request_budgets_ms(load, timeline) if timeline else {}
    return pa.table(
        {
            "request": load.id,
            "stage": load.stage,
            "class_name": pa.array(load.class_name, pa.string()),
            "turn": load.turn,
            "ok": pa.array(load.ok, pa.bool_()),
            "failure": pa.array(load.failure, pa.string(), mask=load.ok),
            "time": pa.array(wall_ns // 1000, pa.timestamp("us", "UTC")),
            "start_s": _rounded(load.scheduled_s - origin_s, 9),
            "prompt_tokens": _counts(load.prompt_tokens),
            "cached_tokens": _counts(load.cached_tokens),
            "output_tokens": _counts(load.tokens),
        }
        | {name: _rounded(np.where(load.ok, 1000 * s, np.nan)) for name, s in latencies_s.items()}
        | {name: _rounded(ms) for name, ms in budgets_ms.items()}
    )


def step_table(timeline: RequestTimeline, probed: ProbedSteps) -> pa.Table:
    """Of the load. The states add up to `step_ms`, which is what a step added to the busy time."""
    steps, periods, during = probed.steps, probed.periods, probed.during
    counts: dict[str, NDArray[Any]] = {
        "step": steps.number,
        "sequences": steps.sequences,
        "waiting": steps.waiting,
        "tokens": steps.tokens,
        "prompt_tokens": probed.batches.prompt_tokens,
    }
    times_s = {"step_ms": periods.length_s}
    times_s |= {"gpu_busy_ms": probed.device.busy_s} if probed.device else {}
    times_s |= {state_column(a): s for a, s in probed.seconds.items() if s[during].any()}
    return pa.table(
        {name: _counts(values[during]) for name, values in counts.items()}
        | {"start_s": _rounded(periods.start_s[during] - timeline.requests.span_s[0], 9)}
        | {name: _rounded(1000 * seconds[during]) for name, seconds in times_s.items()}
    )


def raw_tables(run: Tables) -> dict[str, pa.Table]:
    return {f"raw_{kind.table}": table for kind, table in run.tables.items() if table.num_rows}


def stacked(parts: Iterable[tuple[Labels, dict[str, pa.Table]]]) -> dict[str, pa.Table]:
    """Joins the tables of several runs, with each run's labels as the first columns."""
    pieces: dict[str, list[pa.Table]] = {}
    for labels, tables in parts:
        for name, table in tables.items():
            for place, (column, label) in enumerate(labels.items()):
                table = table.add_column(place, column, pa.repeat(label, table.num_rows))
            pieces.setdefault(name, []).append(table)
    return {name: pa.concat_tables(tables) for name, tables in pieces.items()}


def _rounded(values: Floats, decimals: int = 6) -> pa.Array:
    """To the nanosecond. NaN becomes null, and adding zero turns -0.0 into 0.0."""
    return pa.array(values.round(decimals) + 0.0, mask=np.isnan(values))


def _counts(values: NDArray[Any]) -> pa.Array:
    return pa.array(np.rint(np.nan_to_num(values)).astype(np.int64), mask=np.isnan(values))
