"""The document of `watch`."""

import os

from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.report.document import Detail, Document, InteractiveTimeline, Section, Table, Text
from stallscope.report.results import next_steps, replicas, startup, verdict
from stallscope.report.results.watch_timeline import watch_view
from stallscope.signals.spread import Spread
from stallscope.units import long_duration

_BRIEF_INCIDENTS = 5


def document(result: WatchDiagnosis) -> Document:
    what = f"{result.model} at {result.url} ({result.engine})" if result.url else result.model
    subject = f"{what}, watched from {result.coverage.started}"
    timeline = [InteractiveTimeline(view)] if (view := watch_view(result)) else []
    engine = [*replicas.sections(result), *startup.sections(result.startup)]
    body = [*timeline, *_incidents(result), *traffic(result), *engine]
    return verdict.document(result, subject, result.basis, body)


def _incidents(result: WatchDiagnosis) -> list[Section]:
    if not (incidents := result.incidents):
        return []
    by_cost = sorted(range(len(incidents)), key=lambda index: -incidents[index].lost_seconds)
    rows = [
        (
            i.time,
            i.cause + f" on {i.replica}" * bool(i.replica),
            os.path.relpath(i.detail, result.run) if i.detail else "deleted",
            long_duration(i.duration_s),
            f"{i.failed_requests:,} failed" if i.failed_requests else f"{i.lost_seconds:,.1f} s",
        )
        for i in incidents
    ]
    headings = ("Began", "Cause", "Segment", "Lasted", "Lost")
    table = Table(headings, rows, text_columns=3, brief_rows=by_cost[:_BRIEF_INCIDENTS])
    worst = incidents[by_cost[0]]
    kept = next((incidents[n].detail for n in by_cost if incidents[n].detail), None)
    again = (
        kept and kept != result.run and next_steps.command("report", next_steps.as_argument(kept))
    )
    blocks = [
        table,
        Text(f"The costliest began at {worst.time}. {worst.evidence}"),
        Text(
            f"A segment is a run of its own: `{again}`" if again else "",
            detail=Detail.SUMMARY,
            private=True,
        ),
    ]
    return [Section(incidents_title(result), blocks)]


def incidents_title(result: WatchDiagnosis) -> str:
    shown, count = len(result.incidents), result.coverage.incidents
    return "Incidents" + f", the {shown} costliest of {count:,}" * (shown < count)


def traffic(result: WatchDiagnosis) -> list[Section]:
    if not (result.stages and result.stages[0].output_tokens):
        return []
    stage = result.stages[0]
    cells = {
        "Requests": f"{stage.requests.ok:,}",
        "Tokens/s": f"{stage.output_tokens_per_s:,.1f}",
        "TTFT": _latency(stage.ttft_ms),
        "TPOT": _latency(stage.tpot_ms),
        "E2E": _latency(stage.e2e_ms),
    }
    table = Table(tuple(cells), [tuple(cells.values())])
    return [Section("Traffic, as the engine counted it (mean ms)", [table])]


def _latency(spread: Spread) -> str:
    if spread.mean is None:
        return "-"
    return f"{spread.mean:,.1f}" + (f" (p99 under {spread.p99:,.0f})" if spread.p99 else "")
