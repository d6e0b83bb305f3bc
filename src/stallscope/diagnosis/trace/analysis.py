"""From a trace run to a result. A pure function of the run, so any later version can redo it."""

import msgspec

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.diagnosis.findings import Limit
from stallscope.diagnosis.limit import HOST_BOUND
from stallscope.diagnosis.overview.view import TimelineView
from stallscope.diagnosis.rank import Ranking, rank
from stallscope.diagnosis.trace import caveats
from stallscope.diagnosis.trace.difference import with_difference
from stallscope.diagnosis.trace.kernels import KernelTotals, fold_layers, gpu_busy_us
from stallscope.diagnosis.trace.limit import find_limit
from stallscope.diagnosis.trace.model import GraphModel
from stallscope.diagnosis.trace.results import TraceDiagnosis
from stallscope.diagnosis.trace.steps import mean_steps
from stallscope.diagnosis.trace.summary import summarise_ranks, summarise_steps
from stallscope.diagnosis.trace.timeline import trace_view
from stallscope.diagnosis.trace.what_ifs import replay_what_ifs
from stallscope.diagnosis.verdict import Assessment, Speed, Timing, UnexplainedLoss, conclude
from stallscope.run.trace_reader import TraceRun
from stallscope.timeline.trace.assembly import build_model
from stallscope.timeline.trace.graph import PathPart
from stallscope.timeline.trace.lines import KernelLine
from stallscope.timeline.trace.names import label_of
from stallscope.units import duration
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.fusion import fusable_runs

_SHORTEST_S = 0.5e-6
_DOMINANT_SHARE = 0.4


class DiagnosedTrace:
    """Keeps none of the trace, so that another can be examined to compare with.

    It has a `timeline` only if it is to be `drawn`.
    """

    def __init__(self, run: TraceRun, name: str, *, drawn: bool = False) -> None:
        busy_us, model = gpu_busy_us(run), build_model(run)
        trace = TraceAnalysis(run, model) if model else None
        trace = trace if trace and min(trace.unprofiled_s, trace.traced_s) > _SHORTEST_S else None
        totals = KernelTotals(run, trace)
        devices = (device.name for process in run.manifest.processes for device in process.devices)
        self.result = TraceDiagnosis(
            run=name,
            files=tuple(file.name for file in run.manifest.files),
            device=next(filter(None, devices), None),
            cut_short=any(file.cut_short for file in run.manifest.files) or bool(run.damaged),
            warnings=tuple(caveats.file_warnings(run)),
            verdict="There is no timeline of any work here, so there is nothing to diagnose.",
            kernels=int(totals.count.sum()),
            gpu_busy_us=busy_us,
            top_kernels=totals.largest(totals.total_us),
        )
        self.timeline: TimelineView | None = None
        if trace:
            graph = GraphModel(trace)
            ranking = rank(graph.candidates, graph)
            self.result = _diagnosed(self.result, trace, totals, graph, ranking)
            fixes = {one.cause: graph.change([one]) for one in ranking.confirmed}
            self.timeline = trace_view(trace, fixes) if drawn else None
        self.mean_steps = list(mean_steps(trace)) if trace else []
        steps = sum(len(rank.steps) for rank in trace.ranks) if trace else 1
        self._kernel_us = dict(zip(totals.names, (totals.total_us / steps).tolist(), strict=True))

    def against(self, earlier: "DiagnosedTrace") -> TraceDiagnosis:
        return with_difference(earlier.result, self.result, (earlier._kernel_us, self._kernel_us))


def _diagnosed(
    opening: TraceDiagnosis,
    trace: TraceAnalysis,
    totals: KernelTotals,
    model: GraphModel,
    ranking: Ranking,
) -> TraceDiagnosis:
    first = trace.ranks[0]
    # Off the critical path, the longer kernel comes first.
    critical_kernels = totals.largest(totals.critical_us + totals.total_us / 100)
    limit = find_limit(trace, model.change(ranking.confirmed))
    requested, unmatched = replay_what_ifs(trace)
    seconds = trace.seconds_by_state(trace.critical)
    unexplained = float(seconds[PathPart.UNEXPLAINED] / max(seconds.sum(), 1e-12))
    idle, longest_gaps = trace.gaps
    assessment, verdict = conclude(_timing(trace, ranking, limit, critical_kernels))
    return msgspec.structs.replace(
        opening,
        warnings=(*opening.warnings, *caveats.analysis_warnings(trace, unexplained), *unmatched),
        verdict=verdict,
        assessment=assessment,
        findings=tuple(model.findings(ranking)),
        ruled_out=ranking.ruled_out,
        limit=limit,
        not_seen=tuple(caveats.not_seen(trace)),
        what_if=tuple(dict.fromkeys((*model.what_ifs(ranking), *requested))),
        joint_speedup=ranking.joint_speedup,
        budget=trace.budget(),
        unexplained_share=unexplained,
        replay_error=trace.replay_error,
        steps=len(first.steps) if first.steps.source else 0,
        steps_from=first.steps.source,
        step_ms=trace.unprofiled_s / trace.steps * 1000,
        traced_step_ms=trace.traced_s / trace.steps * 1000,
        phases=summarise_steps(first),
        idle=idle,
        longest_gaps=longest_gaps,
        ranks=summarise_ranks(trace.model),
        critical_kernels=critical_kernels,
        layers=fold_layers(first),
        fusable_runs=fusable_runs(first),
    )


def _timing(
    trace: TraceAnalysis, ranking: Ranking, limit: Limit | None, kernels: tuple[KernelLine, ...]
) -> Timing:
    step_s = trace.unprofiled_s / trace.steps
    subject = "The mean step" if trace.ranks[0].steps.source else "The traced work"
    opening = f"{subject} takes about {duration(step_s)}"
    if trace.traced_s > 1.05 * trace.unprofiled_s:
        opening += f" without the profiler ({duration(trace.traced_s / trace.steps)} as traced)"
    unexplained, longest = [], kernels[0] if kernels else None
    if trace.unexplained_idle_share >= NOTICEABLE_SHARE:
        unexplained.append("much idle time of the GPU is unexplained.")
    elif not trace.on_gpu:
        unexplained.append("the trace has no GPU events.")
    elif limit and limit.kind in (HOST_BOUND, "communication"):
        unexplained.append(f"the GPU waits for {limit.kind}.")
    elif longest and longest.floor_us is None:
        share = longest.critical_us / 1e6 / trace.unprofiled_s
        unknown = f"{label_of(longest.name)} takes {share:.0%} of it, and its floor is not known."
        unexplained += [unknown] * (share >= _DOMINANT_SHARE)
    unchecked = Speed(Assessment.UNKNOWN, "a trace has no baseline to compare it with")
    return Timing(opening, ranking, list(map(UnexplainedLoss, unexplained)), unchecked, step_s)
