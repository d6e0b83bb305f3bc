"""The document of `bench`, `diagnose` and `explain`."""

from dataclasses import replace

from stallscope.diagnosis.overview.build import Overview
from stallscope.diagnosis.results import Diagnosis, Measurement, Profile
from stallscope.report.document import Detail, Document, InteractiveTimeline, Plots, Section, Text
from stallscope.report.results import (
    charts,
    engine,
    experiment,
    latency,
    replicas,
    step_costs,
    trace,
    verdict,
)
from stallscope.units import duration


def document(result: Measurement, overview: Overview | None = None) -> Document:
    """`overview` has what the charts draw beyond the result."""
    where = f" at {result.url}" if result.url else ""
    timeline = [InteractiveTimeline(overview.timeline)] if overview else []
    over_time = [*replicas.sections(result), *timeline]
    figures = [
        Section("Latency and throughput", latency.blocks(result), Detail.SUMMARY),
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
            run=result.run,
        )
    body = [*over_time, *figures, *plots, *step_costs.sections(result), *engine.sections(result)]
    shared = verdict.document(result, subject, "request time", body)
    profile = [_profile(result.profile)] if result.profile else []
    return replace(shared, body=[*shared.body, *profile], next_steps=experiment.next_steps(result))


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
    traced = replace(trace.document(profile.trace), run=None)
    return Section("The engine's profile", [Text(overhead), traced])
