"""From the run of a load to its result, as a pure function of the run."""

import dataclasses
from collections import Counter
from functools import cached_property

import msgspec
from msgspec.structs import replace

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.diagnosis.engine.analysis import EngineAnalysis
from stallscope.diagnosis.engine.caveats import not_seen, replay_warnings
from stallscope.diagnosis.engine.untested import untested_settings
from stallscope.diagnosis.findings import Remedy
from stallscope.diagnosis.fleet.deployment import MOST_UNPLACED, Deployment
from stallscope.diagnosis.fleet.hosts import cluster_warnings, describe_hosts
from stallscope.diagnosis.fleet.pooled import separate_engines
from stallscope.diagnosis.fleet.totals import list_engines
from stallscope.diagnosis.load.counted import CountedReplicas, counted_from_s
from stallscope.diagnosis.load.rate_limits import rate_limit_findings
from stallscope.diagnosis.load.unstreamed import CountedLoad
from stallscope.diagnosis.load.validity import load_warnings
from stallscope.diagnosis.overview.build import Overview, build_overview
from stallscope.diagnosis.overview.engine import ShownEngine
from stallscope.diagnosis.rank import Ranking
from stallscope.diagnosis.results import Diagnosis, Measurement, findings_of
from stallscope.diagnosis.startup.analysis import judge_startup
from stallscope.diagnosis.verdict import (
    Assessment,
    Speed,
    Timing,
    UnexplainedLoss,
    conclude,
    failures_sentence,
    unexplained_losses,
)
from stallscope.diagnosis.watch.binned import Binned
from stallscope.run.manifest import Ending, Workload
from stallscope.run.probe_tables import Step
from stallscope.run.reader import Run
from stallscope.run.tables import Purpose
from stallscope.signals.cache import prefix_cache
from stallscope.signals.failures import find_failures
from stallscope.signals.footprint import memory_by_phase
from stallscope.signals.goodput import SloResult, judge
from stallscope.signals.latency import StageResult, searched_rates, summarise_stages
from stallscope.signals.memory import host_footprints
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import UNFINISHED, read_requests
from stallscope.timeline.budget import add_budgets, share_in
from stallscope.timeline.replicas.affinity import Affinity, find_affinity
from stallscope.timeline.replicas.balance import find_roles
from stallscope.timeline.replicas.counted import count_windows
from stallscope.timeline.replicas.placing import UNPLACED
from stallscope.timeline.replicas.replicas import split_replicas
from stallscope.timeline.sources.load import has_request_steps
from stallscope.timeline.state import State
from stallscope.units import duration


class Analysis:
    """`name` is what the result calls the run. A diagnosis is of a list of `engines`.

    With one replica that served the whole load, `run` and `metrics` are that replica's.
    """

    def __init__(self, run: Run, name: str) -> None:
        self._name = name
        self.sent, self.streams = read_requests(run)
        load = self.sent.answered_load()
        self._has_timeline = load.show_steps or has_request_steps(run, load)
        self._recorded, self._pooled = run, None
        if load.show_steps or run.engines:
            self._recorded, self._pooled = separate_engines(run, self.sent, self.streams)
        self.run = run = self._recorded
        self.fleet = None
        if run.engines and self._has_timeline:
            self.fleet = split_replicas(run, self.sent, self.streams)
        self._ok = self.sent.sent_for(Purpose.LOAD) & self.sent.ok
        self._shared, self._counted = False, self._count_replicas()
        if self._counted:
            self.fleet = None
        if fleet := self.fleet:
            self._shared = len(fleet.replicas) > 1 or UNPLACED in fleet.placement.replica[self._ok]
            self.run = run if self._shared else fleet.replicas[0].run
        self.metrics, self.failures = Metrics(self.run), find_failures(run, self.sent)
        # Once diagnosed: the findings on each engine, beginning with the engine in focus.
        self._found: dict[int, list[Candidate]] = {}
        self._bins: Binned | None = None

    def _count_replicas(self) -> CountedReplicas | None:
        """For named replicas, unless each request is known to have been served by one of them."""
        run = self._recorded
        if not self.fleet or run.manifest.hosts or not run.manifest.parts:
            return None
        unplaced = (self.fleet.placement.replica[self._ok] == UNPLACED).sum()
        counted = {one.part.replica: count_windows(Metrics(one.run)) for one in run.engines}
        roles = any(one.part.role for one in run.engines) or find_roles(counted)
        placed = unplaced <= MOST_UNPLACED * self._ok.sum()
        return None if placed and not roles else CountedReplicas(run, self.sent)

    @cached_property
    def _affinity(self) -> Affinity | None:
        run, fleet = self._recorded, self.fleet
        if fleet and UNPLACED not in fleet.placement.replica[self._ok]:
            replicas = [one.run for one in fleet.replicas]
            return find_affinity(run, self.sent, fleet.placement.replica, replicas)
        if (counted := self._counted) and counted.has_roles:
            return None
        replicas = [one.run for one in (fleet.replicas if fleet else run.engines)]
        return find_affinity(run, self.sent, None, replicas)

    @cached_property
    def engines(self) -> dict[int, EngineAnalysis]:
        """Those on which some of the load succeeded, by their place among the replicas."""
        read = [(self.run, self.sent, self.streams, self.metrics)]
        if self.fleet:
            read = [(r.run, *read_requests(r.run), Metrics(r.run)) for r in self.fleet.replicas]
        load = self.sent.answered_load() if self._shared else None
        return {
            place: EngineAnalysis(run, sent, streams, metrics, load, self._affinity)
            for place, (run, sent, streams, metrics) in enumerate(read)
            if self._has_timeline and sent.answered_load().ok.any()
        }

    @property
    def seen(self) -> LoadEvidence | None:
        """Of the engine that served the whole load."""
        return None if self._shared or not self.engines else self.engines[0].seen

    def measure(self) -> Measurement:
        run, manifest = self._recorded, self._recorded.manifest
        stages = summarise_stages(run, self.sent, self.streams)
        ok = self.sent.where(self._ok)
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
                *(self._pooled.warnings(run) if self._pooled else ()),
                *load_warnings(run, self.sent, stages, cache),
                *cluster_warnings(run, self.sent),
            ),
            hosts=describe_hosts(run),
        )

    def diagnose(self) -> Diagnosis:
        measured, engines = self.measure(), list(self.engines.values())
        deployment = None
        if self.fleet:
            deployment = Deployment(
                self._recorded, self.fleet, self.engines, self.sent, self._shared, self._affinity
            )
        focus = deployment.focus if deployment else next(iter(engines), None)
        run = focus.seen.run if focus else self.run
        startup = focus.startup if focus else judge_startup(run.manifest.log, run.manifest.server)
        result = Diagnosis(
            **msgspec.structs.asdict(measured),
            **(focus.details() if focus else {}),
            verdict="",
            steps=sum(len(one.seen.run.tables[Step]) for one in engines) or len(run.tables[Step]),
            memory=memory_by_phase(run),
            host_memory=host_footprints(run),
            startup=startup,
            not_seen=focus.not_seen if focus else not_seen(run, None, None),
        )
        if self._pooled:
            listed = tuple(list_engines(self._pooled.engines))
            result = replace(result, limit=None, floor=None, replicas=listed)
        timing: Timing | str = (
            "No request that finished was seen on a replica."
            if self.failures.ok
            else "No request finished, so no time is accounted for."
        )
        totals = self._counted.totals if self._counted else None
        if focus:
            whole = deployment or focus
            ranking = (
                self._counted.ranking(focus, self._affinity) if self._counted else whole.ranking
            )
            result = self._with_findings(result, whole, focus, ranking)
            timing = self._timing(ranking, *self._losses_and_speed(whole))
            causes = {one.cause for one in result.findings}
            self._found = {
                place: deployment.findings_on(place)
                if deployment
                else [found for found in one.ranking.confirmed if found.cause in causes]
                for place, one in sorted(self.engines.items(), key=lambda e: e[1] is not focus)
            }
        elif self.failures.ok and not self._has_timeline:
            counted = CountedLoad(self._recorded, self.sent)
            result, totals = (
                counted.with_findings(result),
                counted.totals if counted.budget else None,
            )
            timing = self._timing(counted.ranking, counted.losses, counted.speed)
        assessment, verdict = self._conclude(measured, timing)
        result = replace(result, assessment=assessment, verdict=verdict)
        several = deployment or self._counted
        result = several.located(result) if several else result
        if totals:
            self._bins = Binned(result, totals.history, counted_from_s(self._recorded, self.sent))
        refused = rate_limit_findings(self._recorded, self.sent)
        return replace(result, findings=(*refused, *result.findings))

    def untested_settings(self) -> list[Remedy]:
        return list(untested_settings(self.seen)) if self.seen and not self._counted else []

    def overview(self) -> Overview | None:
        """Has the engines' timelines only after `diagnose`, since `bench` analyses nothing."""
        return build_overview(self.run, self.sent, self.streams, self._shown_engines(), self._bins)

    def _shown_engines(self) -> list[ShownEngine]:
        """The one in focus, then those with findings, then the rest."""

        def shown(place: int, run: Run) -> ShownEngine:
            if place not in self._found:
                return ShownEngine(run, Metrics(run))
            analysed = self.engines[place]
            return ShownEngine(run, analysed.seen.metrics, analysed, self._found[place])

        if not (self.fleet and self._shared):
            parts = () if self.fleet else self._recorded.engines
            counted = (ShownEngine(e.run, Metrics(e.run), name=e.part.replica) for e in parts)
            return [shown(0, self.run), *counted]
        replicas, served = self.fleet.replicas, self.fleet.placement.replica
        with_findings = (place for place, found in self._found.items() if found)
        return [
            dataclasses.replace(
                shown(place, replicas[place].run),
                name=replicas[place].name,
                request_ids=self.sent.id[served == place],
            )
            for place in dict.fromkeys([*[*self._found][:1], *with_findings, *range(len(replicas))])
        ]

    def _with_findings(
        self,
        result: Diagnosis,
        whole: EngineAnalysis | Deployment,
        focus: EngineAnalysis,
        ranking: Ranking,
    ) -> Diagnosis:
        error, warnings = whole.replay_error, (ranking if self._counted else whole).warnings
        return replace(
            result,
            warnings=(*result.warnings, *replay_warnings(error), *warnings),
            budget=whole.budget,
            findings=findings_of(ranking),
            remedies=tuple(focus.remedies()),
            ruled_out=ranking.ruled_out,
            unexplained_share=share_in(whole.budget, State.UNEXPLAINED),
            replay_error=abs(error),
            joint_speedup=ranking.joint_speedup,
        )

    def _timing(self, ranking: Ranking, losses: list[UnexplainedLoss], speed: Speed) -> Timing:
        mean_s = float((self.sent.last_s - self.sent.scheduled_s)[self._ok].mean())
        subject = "Those that succeeded" if self.failures.count else "Requests"
        return Timing(f"{subject} take {duration(mean_s)}", ranking, losses, speed, mean_s)

    def _losses_and_speed(
        self, whole: EngineAnalysis | Deployment
    ) -> tuple[list[UnexplainedLoss], Speed]:
        speed = whole.speed
        if self._counted:
            speed = Speed(Assessment.UNKNOWN, "the replicas were only compared with each other")
        if self._pooled:
            speed = Speed(Assessment.UNKNOWN, "several engines seem to answer behind this URL")
        losses = unexplained_losses(add_budgets(*(one.budget for one in self.engines.values())))
        # To the client, the steps of several engines look like stalls of one.
        return losses * (not self._counted), speed

    def _conclude(self, measured: Measurement, timing: Timing | str) -> tuple[Assessment, str]:
        gone = measured.ending is Ending.SERVER_GONE
        failures = ["The server stopped answering." * gone, failures_sentence(self.failures)]
        assessment, verdict = conclude(timing, failures, failing=gone or self.failures.failing)
        # At every stage: a sweep or a search is meant to go past what the server can take.
        met = [stage.goodput.met for stage in measured.stages if stage.goodput]
        missed = measured.slo and met and not any(met) and not measured.cut_short
        if missed and assessment in (Assessment.HEALTHY, Assessment.UNKNOWN):
            return Assessment.SLOW, f"{verdict} They miss the SLO."
        return assessment, verdict

    def _error(self, any_ok: bool) -> str | None:
        if self.run.manifest.ending is Ending.SERVER_GONE:
            return "the server stopped answering during the run"
        failures = Counter(self.sent.load().failure)
        return None if any_ok or set(failures) <= {UNFINISHED} else "every request failed"


def _judge(
    workload: Workload, stages: tuple[StageResult, ...], cut_short: bool
) -> SloResult | None:
    if workload.slo is None:
        return None
    verdicts = [
        (None if one.ramp_to_per_s else one.rate_per_s, bool(one.goodput and one.goodput.met))
        for one in stages
    ]
    if workload.find_max_rate:
        verdicts = list(searched_rates(workload.slo, stages).items())
    return judge(workload.slo, verdicts, searched=workload.find_max_rate, whole=not cut_short)
