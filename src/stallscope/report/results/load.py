"""The document of `bench`, `diagnose` and `explain`."""

from dataclasses import replace

from stallscope.diagnosis.overview.build import Overview
from stallscope.diagnosis.results import Diagnosis, Measurement, Profile
from stallscope.report.document import (
    Block,
    Detail,
    Document,
    InteractiveTimeline,
    Plots,
    Section,
    Table,
    Text,
    off_screen,
)
from stallscope.report.results import (
    charts,
    engine,
    latency,
    next_steps,
    replicas,
    step_costs,
    trace,
    verdict,
)
from stallscope.signals.latency import StageResult
from stallscope.units import duration


def document(result: Measurement, overview: Overview | None = None) -> Document:
    """`overview` has what the charts draw beyond the result."""
    where = f" at {result.url}" if result.url else ""
    timeline = [InteractiveTimeline(overview.timeline)] if overview else []
    over_time = [*replicas.sections(result), *timeline]
    figures = [
        Section("Latency and throughput", _figures(result), Detail.SUMMARY),
        Section("Latency against throughput", [Plots(list(charts.sweeps(result.stages)))]),
    ]
    plots = _plots(result, overview) if overview else []
    subject = f"{result.model or 'A server'}{where} ({result.engine})"
    if not isinstance(result, Diagnosis):
        return Document(
            subject=subject,
            headline=latency.headline(result),
            findings=verdict.notices(result),
            body=[*figures, *over_time, *plots],
            warnings=result.warnings,
            next_steps=next_steps.sections(result),
            run=result.run,
        )
    details = [*step_costs.sections(result), *engine.sections(result)]
    body = [*over_time, *figures, *plots, *details]
    shared = verdict.document(result, subject, "request time", body)
    profile = [_profile(result.profile)] if result.profile else []
    return replace(shared, body=[*shared.body, *profile])


def _figures(result: Measurement) -> list[Block]:
    """A screen has the first table and that of the SLO, with one short note."""
    speeds, *others = latency.blocks(result)
    assert isinstance(speeds, Table)
    objective = [one for one in others if isinstance(one, Table) and "SLO" in one.headings]
    ranked = _ranked_rows(result)
    tables: list[Block] = [
        replace(one, brief_rows=ranked, until=Detail.BRIEF) for one in (speeds, *objective)
    ]
    starred = any(cell.endswith("*") for row in speeds.rows for cell in row)
    note = "Times are in ms." * bool(speeds.rows)
    note += " * Too few samples: it may well be higher." * starred
    tables.insert(1, Text(note, "quiet", until=Detail.BRIEF))
    return [*tables, *off_screen([speeds, *others])]


def _ranked_rows(result: Measurement) -> list[int]:
    """The fastest, those with failures, the other stages from the last, and then their classes."""
    rows = [row for stage in result.stages for row in (stage, *stage.classes)]
    fastest = max(result.stages, key=lambda stage: stage.requests_per_s, default=None)

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        row = rows[index]
        return row is fastest, bool(row.requests.failed), isinstance(row, StageResult), index

    return sorted(range(len(rows)), key=rank, reverse=True)


def _plots(result: Measurement, overview: Overview) -> list[Section]:
    distributions = list(charts.distributions(overview.distributions, result.stages))
    return [
        Section("Distributions", [Plots(distributions)]),
        Section("Roofline", [Plots([charts.roofline(*overview.step)] if overview.step else [])]),
    ]


def _profile(profile: Profile) -> Section:
    overhead = "The profiled requests were too short to measure the profiler's overhead."
    if profile.slowdown and profile.tpot_ms and profile.profiled_tpot_ms:
        overhead = (
            f"Profiling took TPOT from {duration(profile.tpot_ms / 1000)} to "
            f"{duration(profile.profiled_tpot_ms / 1000)} ({profile.slowdown - 1:+.0%}). "
            "The figures above are without it."
        )
    traced = replace(trace.document(profile.trace), run=None, next_steps=())
    return Section("The engine's profile", [Text(overhead), traced])
