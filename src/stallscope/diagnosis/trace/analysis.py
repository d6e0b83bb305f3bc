"""From a trace run to a result. A pure function of the run, so any later version can redo it."""

import msgspec

from stallscope.diagnosis.findings import Limit, duration
from stallscope.diagnosis.trace import caveats
from stallscope.diagnosis.trace.difference import Side, compare_sides
from stallscope.diagnosis.trace.kernels import KernelTotals, fold_layers, fusable_runs, gpu_busy_us
from stallscope.diagnosis.trace.limit import find_limit
from stallscope.diagnosis.trace.model import Ranking, rank_causes
from stallscope.diagnosis.trace.results import TraceDiagnosis
from stallscope.diagnosis.trace.summary import summarise_ranks, summarise_steps
from stallscope.diagnosis.verdict import Assessment
from stallscope.run.trace_reader import TraceRun
from stallscope.timeline.trace.assembly import build_model
from stallscope.timeline.trace.graph import State
from stallscope.timeline.trace.lines import KernelLine
from stallscope.timeline.trace.names import label_of
from stallscope.whatif.graph.analysis import Study
from stallscope.whatif.graph.asked import replay_asked

_SHORTEST_S = 0.5e-6
_UNCLEAR_SHARE = 0.1
_DOMINANT_SHARE = 0.4


class TraceExamination:
    """Keeps none of the trace, so that another can be examined to compare with."""

    def __init__(self, run: TraceRun, name: str) -> None:
        busy_us, model = gpu_busy_us(run), build_model(run)
        study = Study(run, model) if model else None
        study = study if study and min(study.usual_s, study.traced_s) > _SHORTEST_S else None
        totals = KernelTotals(run, study)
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
        if study:
            self.result = _diagnosed(self.result, study, totals)
        steps = sum(len(rank.steps) for rank in study.ranks) if study else 1
        kernel_us = dict(zip(totals.names, (totals.total_us / steps).tolist(), strict=True))
        causes = tuple(finding.cause for finding in self.result.findings)
        times_ms = self.result.step_ms or 0.0, self.result.traced_step_ms or 0.0
        self._side = Side(self.result.files, *times_ms, self.result.budget, kernel_us, causes)

    def against(self, earlier: "TraceExamination") -> TraceDiagnosis:
        now, then = self.result, earlier.result
        warnings = [f"In the other trace: {warning}" for warning in then.warnings]
        if bool(now.steps_from) != bool(then.steps_from):
            warnings.append("Only one of the two traces has steps, so their times do not compare.")
        elif {p.phase for p in now.phases} != {p.phase for p in then.phases}:
            warnings.append("The two traces have different kinds of steps.")
        if now.device != then.device:
            warnings.append(f"The other trace is from another device: {then.device or 'none'}.")
        difference = compare_sides(earlier._side, self._side)
        return msgspec.structs.replace(now, diff=difference, warnings=(*now.warnings, *warnings))


def _diagnosed(opening: TraceDiagnosis, study: Study, totals: KernelTotals) -> TraceDiagnosis:
    ranking, rank = rank_causes(study), study.ranks[0]
    # Off the critical path, the longer kernel comes first.
    critical_kernels = totals.largest(totals.critical_us + totals.total_us / 100)
    limit = find_limit(study, ranking.fixed)
    asked, unmatched = replay_asked(study)
    seconds = study.seconds_by_state(study.critical)
    unexplained = float(seconds[State.UNEXPLAINED] / max(seconds.sum(), 1e-12))
    idle, longest_gaps = study.gaps
    return msgspec.structs.replace(
        opening,
        warnings=(*opening.warnings, *caveats.study_warnings(study, unexplained), *unmatched),
        verdict=_sentence(study, ranking, limit, critical_kernels),
        assessment=Assessment.SLOW if ranking.findings else Assessment.UNKNOWN,
        findings=ranking.findings,
        ruled_out=ranking.ruled_out,
        limit=limit,
        not_seen=tuple(caveats.not_seen(study)),
        what_if=tuple(dict.fromkeys((*ranking.what_ifs, *asked))),
        joint_speedup=ranking.joint_speedup,
        budget=study.budget(),
        unexplained_share=unexplained,
        replay_error=study.replay_error,
        steps=len(rank.steps) if rank.steps.source else 0,
        steps_from=rank.steps.source,
        step_ms=study.usual_s / study.steps * 1000,
        traced_step_ms=study.traced_s / study.steps * 1000,
        phases=summarise_steps(rank),
        idle=idle,
        longest_gaps=longest_gaps,
        ranks=summarise_ranks(study.model),
        critical_kernels=critical_kernels,
        layers=fold_layers(rank),
        fusable_runs=fusable_runs(rank),
    )


def _sentence(
    study: Study, ranking: Ranking, limit: Limit | None, kernels: tuple[KernelLine, ...]
) -> str:
    step_s = study.usual_s / study.steps
    subject = "The mean step" if study.ranks[0].steps.source else "The traced work"
    opening = f"{subject} takes about {duration(step_s)}"
    if study.traced_s > 1.05 * study.usual_s:
        opening += f" without the profiler ({duration(study.traced_s / study.steps)} as traced)"
    if ranking.findings:
        return f"{opening}; {duration(step_s / ranking.joint_speedup)} is within reach."
    if study.unexplained_idle_share >= _UNCLEAR_SHARE:
        return f"{opening}. No known cause was found, but much idle time of the GPU is unexplained."
    if not study.on_gpu:
        return f"{opening} on the host. The trace has no GPU events."
    if limit and limit.kind in ("host-work", "communication"):
        return f"{opening}. No known cause was found, but the GPU waits for {limit.kind}."
    for kernel in kernels[:1]:
        share = kernel.critical_us / 1e6 / study.usual_s
        if share >= _DOMINANT_SHARE and kernel.floor_us is None:
            return (
                f"{opening}. No known cause was found, but {label_of(kernel.name)} takes "
                f"{share:.0%} of it, and its floor is not known."
            )
    return f"{opening}. No known cause was found, which does not show that this speed is normal."
