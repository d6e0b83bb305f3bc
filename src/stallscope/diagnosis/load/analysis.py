"""From a run to a result. A pure function of the run, so any later version can redo it."""

from collections import Counter
from dataclasses import replace

import msgspec

from stallscope.causes.suspect import Case
from stallscope.diagnosis.fleet.hosts import cluster_warnings, describe_hosts
from stallscope.diagnosis.load import caveats
from stallscope.diagnosis.load.conclusion import Timing, conclude
from stallscope.diagnosis.load.device_time import split_seconds
from stallscope.diagnosis.load.floor import gpu_roofline
from stallscope.diagnosis.load.limit import find_limit
from stallscope.diagnosis.load.remedies import find_remedies, find_untested_settings
from stallscope.diagnosis.load.speed import Speed, check_speed
from stallscope.diagnosis.load.stalls import find_stalls
from stallscope.diagnosis.load.validity import load_warnings
from stallscope.diagnosis.overview.moments import Loss
from stallscope.diagnosis.overview.whole import Insight, Overview, build_overview
from stallscope.diagnosis.rank import Ranking, rank_causes
from stallscope.diagnosis.results import Diagnosis, Measurement, Remedy
from stallscope.diagnosis.startup.analysis import judge_startup
from stallscope.diagnosis.startup.settings import with_settings
from stallscope.diagnosis.verdict import Assessment
from stallscope.engines.catalogue import advice_for
from stallscope.run.manifest import Ending, Workload
from stallscope.run.probe_tables import Step
from stallscope.run.reader import Run
from stallscope.run.tables import Purpose
from stallscope.signals.cache import prefix_cache
from stallscope.signals.deep import summarise_deep
from stallscope.signals.failures import find_failures
from stallscope.signals.footprint import gpu_use, kernel_windows, memory_by_phase
from stallscope.signals.goodput import SloResult, judge
from stallscope.signals.gpus import find_gpu_neighbours
from stallscope.signals.latency import StageResult, summarise_stages
from stallscope.signals.links import links_under_load
from stallscope.signals.memory import host_footprints
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import UNFINISHED, Requests, read_requests
from stallscope.timeline.budget import State, draw_up_budget, request_time_s
from stallscope.timeline.delivery import find_buffering
from stallscope.timeline.sources.estimates import with_estimates
from stallscope.timeline.sources.probe import look_inside
from stallscope.timeline.sources.tokens import infer_timeline
from stallscope.timeline.waste.find import find_waste
from stallscope.whatif.fleet import as_arrived
from stallscope.whatif.gains import Predictor


class Examination:
    """`name` is what the result calls the run.

    `diagnose` sets `case`, `ranking`, `speed` and `doubts`. If the run is one replica's, its
    requests are a `share_of` a larger load.
    """

    def __init__(self, run: Run, name: str, share_of: Requests | None = None) -> None:
        self.run, self._recorded, self._name, self._share_of = run, run, name, share_of
        self.sent, self.streams = read_requests(run)
        self.metrics, self.failures = Metrics(run), find_failures(run, self.sent)
        self.speed: Speed | None = None
        self.case: Case | None = None
        self.ranking: Ranking | None = None
        self.doubts: tuple[str, ...] = ()
        self._insight: Insight | None = None

    def measure(self) -> Measurement:
        run, manifest = self._recorded, self._recorded.manifest
        stages = summarise_stages(run, self.sent, self.streams)
        ok = self.sent.where(self.sent.sent_for(Purpose.LOAD) & self.sent.ok)
        cache = prefix_cache(manifest, ok, self.metrics)
        cut_short = manifest.ending is not Ending.COMPLETE or bool(run.damaged)
        return Measurement(
            run=self._name,
            url=manifest.server.url,
            engine=manifest.server.engine,
            model=manifest.workload.model,
            ending=manifest.ending,
            cut_short=cut_short,
            error=self._error(any(stage.requests.ok for stage in stages)),
            stages=stages,
            slo=_judge(manifest.workload, stages, cut_short),
            prefix_cache=cache,
            # Linux takes a moment to start stamping, so the very first replies may have none.
            timestamps="kernel" if 2 * ok.kernel_stamped.sum() > len(ok) else "client",
            engine_histograms=self.metrics.histograms(),
            warnings=(
                *load_warnings(run, self.sent, stages, cache),
                *cluster_warnings(run, self.sent),
            ),
            hosts=describe_hosts(run),
        )

    def diagnose(self) -> Diagnosis:
        run, measured = self.run, self.measure()
        fields = msgspec.structs.asdict(measured)
        fields |= {"steps": len(run.tables[Step]), "memory": memory_by_phase(run)}
        fields["host_memory"] = host_footprints(run)
        fields["startup"] = judge_startup(run.manifest.log, run.manifest.server)
        if not any(stage.e2e_ms.mean for stage in measured.stages):
            fields["assessment"], fields["verdict"] = conclude(measured, self.failures, None)
            return Diagnosis(**fields, not_seen=caveats.not_seen(run, None, None))
        case, steps_unused = self._open_case()
        timeline, predictor, inside = case.timeline, case.predictor, case.inside
        self.case, gpu = case, gpu_use(run, *case.span_s)
        budget, ranking = draw_up_budget(timeline), rank_causes(case)
        nameless = caveats.nameless_losses(budget)
        findings = with_settings(ranking.findings, fields["startup"])
        found = [finding.cause for finding in findings]
        self.ranking, self.doubts = (
            ranking,
            (*map(str, nameless), *caveats.analysis_warnings(case, found)),
        )
        fields["warnings"] += (*caveats.replay_warnings(predictor.replay_error), *self.doubts)
        self.speed = speed = self._check_speed(case)
        mean_s = float(request_time_s(timeline).mean())
        timing = Timing(mean_s, ranking.joint_speedup, findings, nameless, speed)
        fields["assessment"], fields["verdict"] = conclude(measured, self.failures, timing)
        too_slow = speed.assessment is Assessment.SLOW
        unexplained_s = sum(line.seconds for line in budget if line.state is State.UNEXPLAINED)
        stalls = find_stalls(run, timeline, inside) if inside else ()
        losses = [Loss(s.cause, s.culprit, s.fix, s.lost_s) for s in ranking.guilty]
        self._insight = Insight(timeline, inside, losses, stalls, gpu_roofline(case))
        return Diagnosis(
            **fields,
            budget=budget,
            findings=findings,
            remedies=find_remedies(case, findings),
            ruled_out=ranking.ruled_out,
            limit=None if ranking.findings or nameless or too_slow else find_limit(case, gpu),
            not_seen=caveats.not_seen(run, case, steps_unused),
            unexplained_share=float(unexplained_s / request_time_s(timeline).sum()),
            replay_error=abs(predictor.replay_error),
            joint_speedup=ranking.joint_speedup,
            device_seconds=split_seconds(run, timeline, inside) if inside else (),
            stalls=stalls,
            gpu=gpu,
            gpu_links=links_under_load(run, *case.span_s),
            kernel_windows=kernel_windows(run, case.span_s[0]),
            deep=summarise_deep(run, *case.span_s) if run.manifest.deep else None,
        )

    def untested_settings(self) -> list[Remedy]:
        """Some request must have succeeded."""
        return list(find_untested_settings(self._open_case()[0]))

    def overview(self) -> Overview | None:
        """Has the engine's timeline only after `diagnose`."""
        return build_overview(self.run, self.sent, self.streams, self.metrics, self._insight)

    def _check_speed(self, case: Case) -> Speed:
        return check_speed(case)

    def _open_case(self) -> tuple[Case, str | None]:
        """With why the recorded steps could not be used, if there are some and they could not."""
        run, sent, metrics = self.run, self.sent, self.metrics
        neighbours = find_gpu_neighbours(run, *sent.answered_load().span_s)
        seen = look_inside(run, sent, neighbours) if len(run.tables[Step]) else None
        if isinstance(seen, tuple):
            (timeline, inside), unused = seen, None
        else:
            timeline, inside, unused = infer_timeline(run, sent, self.streams, metrics), None, seen
        if inside:
            held_s = find_buffering(
                run, timeline.requests, self.streams, metrics, timeline.stay.first_s
            )
            timeline = replace(timeline, buffered_s=held_s)
        else:
            timeline = with_estimates(timeline, run.manifest.server, metrics, neighbours)
        timeline, waste = find_waste(run, timeline, sent, metrics, inside)
        workload, load = run.manifest.workload, self._share_of or timeline.requests
        predictor = Predictor(timeline, as_arrived(workload) if self._share_of else workload)
        advice = advice_for(run.manifest.server)
        case = Case(run, timeline, metrics, predictor, advice, neighbours, inside, waste, load)
        return case, unused

    def _error(self, any_ok: bool) -> str | None:
        if self.run.manifest.ending is Ending.SERVER_GONE:
            return "the server stopped answering during the run"
        failures = Counter(self.sent.failure[self.sent.sent_for(Purpose.LOAD)])
        return None if any_ok or set(failures) <= {UNFINISHED} else "every request failed"


def _judge(
    workload: Workload, stages: tuple[StageResult, ...], cut_short: bool
) -> SloResult | None:
    if workload.slo is None:
        return None
    verdicts = [
        (
            None if stage.ramp_to_per_s else stage.rate_per_s,
            bool(stage.goodput and stage.goodput.met),
        )
        for stage in stages
    ]
    return judge(workload.slo, verdicts, searched=workload.find_max_rate, whole=not cut_short)
