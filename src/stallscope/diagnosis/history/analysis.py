"""From a stored history to its result."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from msgspec import structs

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.diagnosis.accounts import Account, SumsModel
from stallscope.diagnosis.fleet.totals import list_engines
from stallscope.diagnosis.history import caveats, sentences
from stallscope.diagnosis.history.bins import binned
from stallscope.diagnosis.history.incidents import describe, join_troubles
from stallscope.diagnosis.history.peers import compare_peers
from stallscope.diagnosis.history.replica import ReplicaHistory, Span, replica_histories
from stallscope.diagnosis.history.results import Event, EventKind, HistoryDiagnosis
from stallscope.diagnosis.rank import Ranking, rank
from stallscope.diagnosis.replicas import ReplicaResult
from stallscope.diagnosis.results import Finding, findings_of
from stallscope.diagnosis.verdict import Assessment, Speed, Timing, conclude, say_failed
from stallscope.diagnosis.watch.results import SERVER_DOWN, Coverage, Incident
from stallscope.diagnosis.watch.totals import MAX_INCIDENTS
from stallscope.engines.engine import Signal
from stallscope.run.history import DOWN_S, HistoryRun
from stallscope.run.manifest import Ending
from stallscope.signals.cache import counted_cache
from stallscope.signals.engine_latency import watched_stage
from stallscope.signals.failures import counted_failures
from stallscope.signals.scrapes import over
from stallscope.signals.series import Intervals, Range
from stallscope.timeline.budget import Phase, add_budgets, share_in
from stallscope.timeline.gauges.timeline import Basis
from stallscope.timeline.replicas.data_parallel import EngineTotals
from stallscope.timeline.sources.history import PeriodTimeline
from stallscope.timeline.state import State
from stallscope.units import clock_time, long_duration
from stallscope.whatif.gains import Savings, saved_s, speedup_from

# A part of the history, the replica that it is of, and the causes that were found in it.
_Part = tuple[PeriodTimeline, str, Sequence[Candidate]]

_MOST_EVENTS = 200
# Normal periods differ from each other by about this much.
_MARGIN = 1.25


class HistoryAnalysis:
    """Of the whole run, or of a span of it in Unix seconds."""

    def __init__(self, run: HistoryRun, span_s: Span | None = None) -> None:
        self.run, self.manifest = run, run.manifest
        self.span_s = span_s or (run.manifest.start_s, run.manifest.end_s)
        self.replicas = {one.place: one for one in replica_histories(run, self.span_s)}
        compare_peers(self.replicas.values(), self.span_s, run.manifest.step_s)
        self.troubles = join_troubles(self.replicas, run.manifest.step_s)
        self.incidents = [describe(own, self.replicas, self.span_s[0]) for own in self.troubles]

    @cached_property
    def totals(self) -> dict[int, EngineTotals]:
        return {place: _totals(one) for place, one in self.replicas.items()}

    @cached_property
    def counted(self) -> EngineTotals:
        return sum(self.totals.values(), EngineTotals())

    @cached_property
    def slow(self) -> list[_Part]:
        return [
            (one.timeline, self.replicas[one.place].replica.name, one.found)
            for own in self.troubles
            for one in own
            if one.timeline
        ]

    @cached_property
    def calm(self) -> list[_Part]:
        return [(one.rest[0], one.replica.name, one.rest[1]) for one in self.replicas.values()]

    def diagnose(self, name: str, *, whole: bool = False) -> HistoryDiagnosis:
        """The budget is that of the slow periods, unless there are none or the others queue too."""
        manifest, replicas = self.manifest, list(self.replicas.values())
        calm_s = sum(timeline.total_s for timeline, _, _ in self.calm)
        queued_s = sum(one.lost_s for _, _, found in self.calm for one in found)
        whole |= not self.slow or queued_s > NOTICEABLE_SHARE * calm_s
        parts = self.slow + self.calm * whole
        budget = add_budgets(*(timeline.budget for timeline, _, _ in parts))
        budget = tuple(sorted(budget, key=lambda line: list(Phase).index(line.phase)))
        ranking, findings = self._rank(parts)
        length_s, finished = self.span_s[1] - self.span_s[0], self._finished
        assessment, verdict = self._conclude(ranking)
        damaged = len(self.run.scrapes) < len(manifest.replicas)
        return HistoryDiagnosis(
            run=name,
            url=manifest.url,
            engine=_listed(one.replica.engine for one in replicas),
            model=_listed(one.replica.model for one in replicas),
            ending=Ending.COMPLETE,
            cut_short=damaged,
            error=None,
            stages=(watched_stage(self.counted, finished, length_s),),
            slo=None,
            prefix_cache=counted_cache("as the server's own traffic left it", self.counted),
            timestamps="engine",
            engine_histograms=self.counted.histograms(),
            warnings=(
                *["The run is damaged, and some replicas are missing."] * damaged,
                *caveats.warnings(manifest, replicas),
            ),
            verdict=verdict,
            assessment=assessment,
            replicas=tuple(self._list_replicas()),
            budget=budget,
            findings=findings,
            not_seen=tuple(caveats.not_seen(replicas, self.incidents)),
            unexplained_share=share_in(budget, State.UNEXPLAINED) if budget else None,
            joint_speedup=ranking.joint_speedup if budget else None,
            basis=Basis.REQUESTS if whole else Basis.INCIDENTS,
            coverage=self._coverage(),
            incidents=self.costliest(),
            history=binned(replicas, self.span_s, manifest.step_s),
            ended=clock_time(self.span_s[1]),
            step_s=manifest.step_s,
            events=tuple(self._events[-_MOST_EVENTS:]),
        )

    def costliest(self) -> tuple[Incident, ...]:
        """Of the slow periods, and of the failures, which cost no request time."""
        slow = sorted((i for i in self.incidents if i.slowdown), key=lambda i: -i.lost_seconds)
        failed = sorted((i for i in self.incidents if not i.slowdown), key=lambda i: -i.duration_s)
        kept = (*slow[:MAX_INCIDENTS], *failed[:MAX_INCIDENTS])
        return tuple(sorted(kept, key=lambda incident: incident.start_s))

    @property
    def _finished(self) -> float:
        return self.counted.gained(f"{Signal.E2E_S}.count")

    def _rank(self, parts: Sequence[_Part]) -> tuple[Ranking, tuple[Finding, ...]]:
        accounts: dict[str, Account] = defaultdict(Account)
        where: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for timeline, replica, found in parts:
            for one in (one for one in found if one.scenario.removed):
                accounts[one.cause].add(one, _savings(timeline, one))
                where[one.cause][replica] += one.lost_s
        worst = {i.cause: i for i in sorted(self.incidents, key=lambda i: i.lost_seconds)}
        candidates = [account.candidate(cause) for cause, account in accounts.items()]
        candidates = [_as_of(worst[c.cause], c) if c.cause in worst else c for c in candidates]
        total_s = sum(timeline.total_s for timeline, _, _ in parts)
        first_s = sum(timeline.period.first_s for timeline, _, _ in parts)
        ranking = (
            rank(candidates, SumsModel(total_s, first_token_s=first_s)) if total_s else Ranking()
        )
        hosts = {one.replica.name: one.replica.host for one in self.replicas.values()}
        findings = findings_of(ranking)
        if len(self.replicas) > 1:
            most = {cause: max(own, key=own.__getitem__) for cause, own in where.items()}
            findings = tuple(
                structs.replace(f, replica=most[f.cause], host=hosts[most[f.cause]] or None)
                for f in findings
            )
        return ranking, findings

    def _conclude(self, ranking: Ranking) -> tuple[Assessment, str]:
        failures = counted_failures(self.counted, self._finished)
        said = [f"{say_failed(failures.kinds, failures.requests)}."] if failures.kinds else []
        slow = [one for one in self.incidents if one.slowdown]
        several = f" on {len(self.replicas)} replicas" * (len(self.replicas) > 1)
        opening = f"In {long_duration(self.span_s[1] - self.span_s[0])}{several} there"
        if not self.incidents:
            why = "a history only shows what was slower than at other times"
            timing: Timing | str = Timing(
                f"{opening} was no incident",
                ranking,
                (),
                Speed(Assessment.UNKNOWN, why),
                None,
                "request time",
            )
            if not any(timeline.total_s for timeline, _, _ in self.calm):
                timing = f"{opening} was no request."
            return conclude(timing, said, failing=failures.failing)
        worst = max(self.incidents, key=lambda one: (one.lost_seconds, one.duration_s))
        count, described = len(self.incidents), sentences.of_worst(worst)
        verdict = f"{opening} were {count:,} incidents. The costliest was {described}."
        if count == 1:
            verdict = f"{opening} was one incident: {described}."
        failing = failures.failing or not slow or self._was_all_down()
        assessment, verdict = conclude(verdict, said, failing=failing)
        return (assessment if failing else Assessment.SLOW), verdict

    def _was_all_down(self) -> bool:
        """Whether an outage took all of a group's replicas."""
        sizes = Counter(one.replica.group for one in self.replicas.values())
        return any(
            len({one.place for one in own}) == sizes[self.replicas[own[0].place].replica.group]
            for own in self.troubles
            if own[0].found[0].cause == SERVER_DOWN
        )

    def _list_replicas(self) -> Iterator[ReplicaResult]:
        causes: dict[int, dict[str, None]] = defaultdict(dict)
        for one in (one for own in self.troubles for one in own):
            causes[one.place][one.found[0].cause] = None
        listed = list_engines({str(place): own for place, own in self.totals.items()})
        sums = [own.slices.work.where(own.within).summed() for own in self.replicas.values()]
        total_s = sum(one.total_s for one in sums)
        for (place, own), result, period in zip(self.replicas.items(), listed, sums, strict=True):
            yield structs.replace(
                result,
                name=own.replica.name,
                host=own.replica.host,
                time_share=over(period.total_s, total_s),
                tpot_ms=1000 * period.token_s or None,
                causes=tuple(causes[place]),
            )

    @cached_property
    def _events(self) -> list[Event]:
        start_s, end_s = self.span_s
        events = (
            Event(time_s - start_s, clock_time(time_s), kind, one.replica.name, detail)
            for one in self.replicas.values()
            for time_s, kind, detail in one.events
            if start_s <= time_s <= end_s + self.manifest.step_s
        )
        return sorted(events, key=lambda event: event.start_s)

    def _coverage(self) -> Coverage:
        """Its seconds are those in which any replica was seen, was busy, or was down."""
        every = [one.slices for one in self.replicas.values()]
        starts_s = np.concatenate([[], *(one.edges[:-1] for one in every)])
        ends_s = np.concatenate([[], *(one.edges[1:] for one in every)])
        slices = Intervals(starts_s, ends_s).clipped(*self.span_s)
        busy = np.concatenate([[], *(one.work.decode_s + one.work.first_s for one in every)]) > 0
        down = np.concatenate([[], *(one.gained(DOWN_S) for one in every)]) > 0
        watched_s, busy_s, down_s = (
            float(slices.where(chosen).covered().values[-1:].sum())
            for chosen in (~down, busy, down)
        )
        restarts = sum(event.kind is EventKind.RESTART for event in self._events)
        started, incidents = clock_time(self.span_s[0]), len(self.incidents)
        return Coverage(
            started, watched_s, busy_s, down_s, restarts, restarts, 0, 0, incidents, self.span_s[0]
        )


def _totals(replica: ReplicaHistory) -> EngineTotals:
    slices, within = replica.slices, replica.within
    levels = {
        gauge.value: slices.values(gauge, within) for gauge in (Signal.WAITING, Signal.KV_USAGE)
    }
    peaks = {name: float(np.nanmax(own)) for name, own in levels.items() if np.isfinite(own).any()}
    return EngineTotals(slices.gains(replica.period), peaks)


def _savings(timeline: PeriodTimeline, found: Candidate) -> Savings:
    total_s, speedup = timeline.total_s, speedup_from(timeline.total_s, found.lost_s)
    low_s, high_s = (saved_s(total_s, max(speedup * by, 1)) for by in (1 / _MARGIN, _MARGIN))
    early = (line for line in timeline.budget if line.phase is not Phase.DECODE)
    first_s = sum(line.seconds for line in early if line.state in found.scenario.removed)
    alone_s = Range(low_s, found.lost_s, high_s)
    return Savings(alone_s, found.lost_s, first_token_s=first_s)


def _as_of(worst: Incident, found: Candidate) -> Candidate:
    """The cause of an incident is a finding, however small its share."""
    evidence = (
        f"From {worst.time}, requests{sentences.where(worst)} were {worst.slowdown or 1:.1f}x as "
        f"slow for {long_duration(worst.duration_s)}. {worst.evidence}"
    )
    return replace(found, evidence=evidence, culprit=worst.culprit, least_share=0.0)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(list(dict.fromkeys(filter(None, names)))[:16])
