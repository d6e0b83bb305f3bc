"""The document of `watch`."""

from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.report.document import Document, InteractiveTimeline, Section, Table, Text
from stallscope.report.results import replicas, startup, verdict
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
    table = Table(
        ("Began", "Lasted", "Seconds lost", "Cause", "Detail"),
        [
            (
                i.time,
                long_duration(i.duration_s),
                f"{i.lost_seconds:,.1f}",
                i.cause,
                i.detail or "deleted",
            )
            for i in incidents
        ],
        brief_rows=by_cost[:_BRIEF_INCIDENTS],
    )
    blocks = [
        table,
        Text(f"The costliest: {incidents[by_cost[0]].evidence}"),
        Text("`stallscope report DETAIL` explains that minute."),
    ]
    return [Section(f"Incidents ({len(incidents)} of {result.coverage.incidents})", blocks)]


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
