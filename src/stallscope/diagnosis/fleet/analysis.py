"""From a run of several engines to one result. Each replica is examined as a single server is."""

import dataclasses
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from stallscope.causes.suspect import Case
from stallscope.diagnosis.fleet import sentences
from stallscope.diagnosis.fleet.charges import Examined, charge_all
from stallscope.diagnosis.fleet.model import FleetRanking
from stallscope.diagnosis.fleet.totals import add_budgets, list_engines, list_replicas
from stallscope.diagnosis.load import caveats
from stallscope.diagnosis.load.analysis import Examination
from stallscope.diagnosis.load.conclusion import Timing, conclude
from stallscope.diagnosis.load.speed import Speed
from stallscope.diagnosis.overview.whole import Overview
from stallscope.diagnosis.results import Diagnosis, Finding, Measurement, Remedy
from stallscope.diagnosis.verdict import Assessment
from stallscope.run.reader import Run
from stallscope.run.tables import Metric, Purpose
from stallscope.signals.metrics import Metrics
from stallscope.timeline.budget import State
from stallscope.timeline.replicas.data_parallel import add_up, as_replicas, engine_runs
from stallscope.timeline.replicas.gateway import as_seen_by_client, find_other_engines
from stallscope.timeline.replicas.replicas import split_replicas
from stallscope.timeline.replicas.routing import Routing
from stallscope.timeline.timeline import Timeline
from stallscope.whatif.fleet import FleetReplay, Plan

# With more of the requests in no known place, nothing is said of the router.
_MOST_UNPLACED = 0.1


class FleetExamination(Examination):
    """With one replica that served it all, `run`, `case` and the overview are that replica's."""

    def __init__(self, run: Run, name: str) -> None:
        super().__init__(run, name)
        self._hosts = [host.name for host in run.manifest.hosts] or [""]
        self._pinned = bool(self.sent.engine[self.sent.sent_for(Purpose.LOAD)].any())
        self.fleet = split_replicas(run, self.sent, self.streams)
        self._ok = self.sent.sent_for(Purpose.LOAD) & self.sent.ok
        replicas, placed = self.fleet.replicas, self.fleet.placement.replica[self._ok] >= 0
        self._shared = len(replicas) > 1 or not placed.all()
        self._sole = None if self._shared else Examination(replicas[0].run, name)
        if self._sole:
            self.run, self.metrics = self._sole.run, self._sole.metrics

    def diagnose(self) -> Diagnosis:
        measured = self.measure()
        if not (examined := list(self._examine())):
            return self._undiagnosed(measured)
        charge_all(examined)
        ok, fleet = self.sent.where(self._ok), self.fleet
        total_s = float((ok.last_s - ok.scheduled_s).sum())
        unplaced = ok.where(~np.isin(ok.id, np.concatenate([one.served.id for one in examined])))
        whole = all(r.whole for r in fleet.replicas) and len(unplaced) <= _MOST_UNPLACED * len(ok)
        ranking, error = self._rank(examined, total_s, whole)
        findings, joint = ranking.findings(self._hosts), ranking.joint_speedup()
        first = findings[0] if findings else None
        focus = max(
            examined, key=lambda o: (bool(first and first.replica == o.replica.name), o.total_s)
        )
        if self._sole:
            self.case, findings = (
                self._sole.case,
                _with_own_gains(findings, focus.diagnosis.findings),
            )
        nameless = caveats.nameless_losses(add_budgets(examined, None))
        timing = Timing(total_s / len(ok), joint, findings, nameless, _speed(examined, whole))
        assessment, opening = conclude(measured, self.failures, timing)
        budget, host = add_budgets(examined, unplaced), self._hosts[focus.replica.shown.part.host]
        settled = {f.cause for f in findings} | {item.cause for item in ranking.ruled_out}
        cleared = sentences.ruled_out_by_all(examined, focus, host)
        doubts = (
            *caveats.replay_warnings(error),
            *sentences.doubts(fleet, examined, len(ok), pinned=self._pinned),
        )
        measured = replace(measured, warnings=(*measured.warnings, *ranking.warnings, *doubts))
        return replace(
            focus.diagnosis,
            **msgspec.structs.asdict(measured),
            verdict=" ".join([opening, *sentences.whereabouts(fleet, examined, first)]),
            assessment=assessment,
            budget=budget,
            findings=tuple(findings),
            remedies=self._remedies(focus, findings),
            ruled_out=(*ranking.ruled_out, *(one for one in cleared if one.cause not in settled)),
            limit=None if findings or not whole else focus.diagnosis.limit,
            not_seen=tuple(sentences.not_seen(self._recorded.manifest, fleet, examined)),
            unexplained_share=sum(b.seconds for b in budget if b.state is State.UNEXPLAINED)
            / total_s,
            replay_error=abs(error),
            joint_speedup=joint,
            steps=sum(one.diagnosis.steps for one in examined),
            replicas=tuple(list_replicas(fleet.replicas, examined, self._hosts, ranking.causes_of)),
            detailed_replica=focus.replica.name,
        )

    def untested_settings(self) -> list[Remedy]:
        return self._sole.untested_settings() if self._sole else []

    def overview(self) -> Overview | None:
        return self._sole.overview() if self._sole else super().overview()

    def _remedies(self, focus: Examined, findings: Sequence[Finding]) -> tuple[Remedy, ...]:
        """Data-parallel engines have one command, and a cluster's replicas each their own."""
        if not self._shared:
            return focus.diagnosis.remedies
        gains = {f.cause: f.predicted_speedup for f in findings if not f.host}
        return tuple(
            replace(one, predicted_speedup=gains[one.cause]) if one.metric == "e2e_ms" else one
            for one in focus.diagnosis.remedies
            if one.cause in gains
        )

    def _examine(self) -> Iterator[Examined]:
        load = self.sent.answered_load()
        for place, replica in enumerate(self.fleet.replicas):
            examination = self._sole or Examination(replica.run, self._name, share_of=load)
            diagnosis = examination.diagnose()
            if examination.case:
                yield Examined(place, replica, examination, diagnosis, examination.case.timeline)

    def _undiagnosed(self, measured: Measurement) -> Diagnosis:
        assessment, verdict = conclude(measured, self.failures, None)
        return Diagnosis(
            **msgspec.structs.asdict(measured),
            verdict=verdict,
            assessment=assessment,
            not_seen=tuple(sentences.not_seen(self._recorded.manifest, self.fleet, ())),
            replicas=tuple(list_replicas(self.fleet.replicas, (), self._hosts, lambda _: ())),
        )

    def _rank(
        self, examined: list[Examined], total_s: float, whole: bool
    ) -> tuple[FleetRanking, float]:
        """With how far the replay is off the run."""
        replicas, workload = self.fleet.replicas, self._recorded.manifest.workload
        timelines: list[Timeline | None] = [None] * len(replicas)
        routing = Routing(*np.zeros((2, len(replicas))))
        for one in examined:
            timelines[one.place] = one.timeline
            routing.requests[one.place], routing.seconds[one.place] = one.requests, one.total_s
        replay = FleetReplay(timelines, workload, shared=self._shared, whole=whole)
        error = replay.outlook(Plan({})).e2e_s * routing.requests.sum() / routing.seconds.sum() - 1
        routed = routing if whole and len(replicas) > 1 and not self._pinned else None
        return FleetRanking(examined, replicas, routed, replay, total_s), float(error)


class UnplacedExamination(Examination):
    """Of several engines behind one URL, where it is not known which served which request."""

    def __init__(self, run: Run, name: str, evidence: str | None, engines: dict[str, Run]) -> None:
        """With `evidence` of engines that the counters do not cover, these are not used."""
        server = replace(run.manifest.server, slots=None)
        pooled = dataclasses.replace(run, manifest=replace(run.manifest, server=server))
        super().__init__(as_seen_by_client(run) if evidence else pooled, name)
        self._engines = {label: add_up(Metrics(own)) for label, own in engines.items()}
        self._warning = sentences.unplaced(evidence, len(engines))

    def measure(self) -> Measurement:
        measured = super().measure()
        if self.run.manifest.command == "bench" and len(self.run.tables[Metric]):
            return measured
        return replace(measured, warnings=(self._warning, *measured.warnings))

    def diagnose(self) -> Diagnosis:
        return replace(super().diagnose(), limit=None, replicas=tuple(list_engines(self._engines)))

    def _check_speed(self, case: Case) -> Speed:
        return Speed(Assessment.UNKNOWN, "several engines seem to answer behind this URL")


def examine(run: Run, name: str) -> Examination:
    """Of any run of a load."""
    if run.engines:
        return FleetExamination(run, name)
    alone = Examination(run, name)
    evidence = find_other_engines(run, alone.sent, alone.streams, alone.metrics)
    engines = {} if alone.metrics.server_changes() else engine_runs(run, alone.metrics)
    if engines and not evidence and (split := as_replicas(run, alone.sent, engines)):
        return FleetExamination(split, name)
    return UnplacedExamination(run, name, evidence, engines) if evidence or engines else alone


def _speed(examined: Sequence[Examined], whole: bool) -> Speed:
    """The worst replica's."""
    speeds = [one.examination.speed for one in examined if one.examination.speed]
    if not whole:
        speeds.append(Speed(Assessment.UNKNOWN, "not every request was seen on a replica"))
    worst_first = [Assessment.SLOW, Assessment.UNKNOWN, Assessment.HEALTHY]
    return min(speeds, key=lambda speed: worst_first.index(speed.assessment))


def _with_own_gains(findings: list[Finding], own: Sequence[Finding]) -> list[Finding]:
    """With no router in the replay, the replica's own intervals hold."""
    by_cause = {finding.cause: finding for finding in own}
    return [
        replace(by_cause.get(f.cause, f), replica=f.replica, host=f.host, rank=f.rank)
        for f in findings
    ]
