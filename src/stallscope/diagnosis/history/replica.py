"""One replica's history: its normal periods, its incidents, and the cause of each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.causes.base.evidence import HistoryEvidence
from stallscope.causes.base.registry import cause_of, detect_all
from stallscope.diagnosis.history import sentences
from stallscope.diagnosis.history.events import Happening, happenings, predecessors
from stallscope.diagnosis.history.results import EventKind
from stallscope.diagnosis.watch.incidents import failure_candidate
from stallscope.diagnosis.watch.results import SERVER_DOWN
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.run.history import HistoryRun
from stallscope.signals.counters import as_count
from stallscope.signals.failures import counted_failures
from stallscope.signals.scrapes import Slices, Work, over, slice_up
from stallscope.signals.series import Flags, ratio
from stallscope.timeline.history import periods
from stallscope.timeline.history.change import Change
from stallscope.timeline.history.host import HostChange, medians_of
from stallscope.timeline.history.normal import Normal, find_normal
from stallscope.timeline.preemption import KV_FULL
from stallscope.timeline.replicas.data_parallel import EngineTotals
from stallscope.timeline.sources.history import PeriodTimeline, plain_timeline, slow_timeline
from stallscope.timeline.state import QUEUES, State
from stallscope.whatif.scenario import Scenario

Span = tuple[float, float]

# Normal periods of earlier replicas in its place count for a replica too, this far back.
_MOST_PREDECESSORS = 3
# Requests that arrive at random sometimes come together, for so many scrapes.
_BURST_SCRAPES = 2.5
# Of what more traffic costs, a queue is named first from this share on.
_QUEUE_FIRST = 0.25
_ONSET_SLICES = 20


@dataclass(frozen=True)
class Trouble:
    """An incident on one replica. `found` has its cause first. A failure has no `timeline`."""

    place: int
    slices: slice
    span_s: Span
    found: tuple[Candidate, ...]
    timeline: PeriodTimeline | None = None
    failed: int = 0

    @property
    def is_of_traffic(self) -> bool:
        return bool(self.found[0].scenario.removed & {*QUEUES, State.LARGER_BATCH})

    @property
    def lost_s(self) -> float:
        return sum(self.timeline.losses.values()) if self.timeline else 0.0


class ReplicaHistory:
    """Only the slices `within` the span are judged. All show what is normal."""

    def __init__(self, run: HistoryRun, place: int, earlier: Sequence[int], span_s: Span) -> None:
        self.place, self.replica, self._manifest = place, run.manifest.replicas[place], run.manifest
        self.slices = slices = _slices(run, place)
        self.events = happenings(run, place, next(iter(earlier), None))
        self.period, self._asked_s = slices.during(*span_s), span_s
        self.within = self._flags(self.period)
        found = find_normal(
            Work.concatenate([slices.work, *(_slices(run, n).work for n in earlier)])
        )
        self.normal: Normal | None = found[0] if found else None
        self._is_normal = found[1][: len(slices.work)] if found else np.ones(len(slices.work), bool)
        self._left_out = np.zeros(len(slices.work), bool)
        self.troubles = self._find_troubles()

    def _find_troubles(self) -> list[Trouble]:
        slices, manifest = self.slices, self._manifest
        down = list(periods.outages(slices, manifest.step_s))
        return [
            *(one for one in self._slow_periods() if one.slices not in down),
            *map(self._failing, self._cut(periods.failing_periods(slices))),
            *map(self._down, self._cut(down)),
        ]

    def _slow_periods(self) -> list[Trouble]:
        """A queue that follows a slow period at once is its backlog."""
        found: list[Trouble] = []
        every = periods.slow_periods(self.slices.work, self.normal, self._manifest.scrape_s)
        for period in self._cut(every):
            if not (new := self._slow(period)):
                continue
            if (
                found
                and period.start <= (last := found[-1]).slices.stop + 1
                and _goes_on(last, new)
            ):
                new = self._slow(slice(found.pop().slices.start, period.stop)) or last
            found.append(new)
        return found

    @property
    def calm(self) -> Flags:
        """The slices within the span that are in no slow period."""
        calm = self.within & ~self._left_out
        for one in self.troubles:
            calm[one.slices] &= one.timeline is None
        return calm

    @cached_property
    def rest(self) -> tuple[PeriodTimeline, list[Candidate]]:
        """Of the calm slices, in which a short queue may still add up."""
        timeline = self._plain(self.calm)
        return timeline, self._detect(timeline, None)

    def lasting(self, span_s: Span, found: Candidate, state: State) -> Trouble | None:
        """Of a loss that only the other replicas show."""
        period = self.slices.during(*span_s)
        timeline = self._plain(self._flags(period)).with_loss(state, found.lost_s)
        found = replace(
            found,
            lost_s=sum(timeline.losses.values()),
            scenario=Scenario(frozenset(timeline.losses)),
        )
        return Trouble(self.place, period, span_s, (found,), timeline) if found.lost_s else None

    def _cut(self, found: Iterable[slice]) -> Iterator[slice]:
        """One that only reaches in by the error of its dates is not of this span."""
        for period in found:
            kept = period.start + np.flatnonzero(self.within[period])
            start_s, end_s = self._span_s(period)
            inside_s = min(end_s, self._asked_s[1]) - max(start_s, self._asked_s[0])
            asked_s = self._asked_s[1] - self._asked_s[0]
            least_s = min(1.5 * self._manifest.step_s, (end_s - start_s) / 2, asked_s / 2)
            if len(kept) and inside_s >= least_s:
                yield slice(kept[0], kept[-1] + 1)
            else:
                self._left_out[period] = True

    def _slow(self, period: slice) -> Trouble | None:
        chosen, restart = self._flags(period), self._restart_at(period)
        if self.normal is None:
            timeline = self._plain(chosen)
        else:
            onset = self._flags(slice(period.start, min(period.start + _ONSET_SLICES, period.stop)))
            whole, early = (
                Change(self.slices.work.where(own).summed(), self.normal, self._full_kv_share(own))
                for own in (chosen, onset)
            )
            timeline = slow_timeline(whole, early, self._host(chosen), restarted=bool(restart))
        if not (losses := timeline.losses) or self._is_only_busy(timeline):
            return None
        state = max(losses, key=losses.__getitem__)
        if (
            state is State.LARGER_BATCH
            and losses.get(State.WAITING, 0) >= _QUEUE_FIRST * losses[state]
        ):
            state = State.WAITING
        found = self._detect(timeline, restart)
        named = [one for one in found if state in one.scenario.removed]
        first = named[0] if named else sentences.without_a_cause(timeline, state)
        first = replace(
            first,
            cause=cause_of(state),
            evidence=f"{sentences.against_normal(timeline)} {first.evidence}".strip(),
        )
        others = (one for one in found if one.cause != first.cause)
        return Trouble(self.place, period, self._span_s(period), (first, *others), timeline)

    def _is_only_busy(self, timeline: PeriodTimeline) -> bool:
        """A burst, or larger batches that leave a token under twice its usual time."""
        losses, period, change = timeline.losses, timeline.period, timeline.change
        of_traffic = losses.get(State.WAITING, 0) + losses.get(State.LARGER_BATCH, 0)
        if change and change.least_slowness < periods.SLOWDOWN:
            of_traffic += losses.get(State.UNEXPLAINED, 0) * (not period.stuck_s)
        # What such traffic should take is only extrapolated.
        if change and change.is_beyond_normal and timeline.slowdown < periods.BUSIER_SLOWDOWN:
            of_traffic += losses.get(State.SLOW_STEPS, 0)
        if of_traffic < sum(losses.values()) / 2:
            return False
        if timeline.slowdown >= 2 * periods.BUSIER_SLOWDOWN:
            return False
        queued = period.queue_s >= NOTICEABLE_SHARE * period.total_s
        late = period.first_s >= periods.BUSIER_SLOWDOWN * timeline.lost_s(State.COMPUTING).sum()
        return period.length_s < _BURST_SCRAPES * self._manifest.scrape_s or not (
            queued or late or timeline.slowdown >= periods.BUSIER_SLOWDOWN
        )

    def _failing(self, period: slice) -> Trouble:
        gains = EngineTotals(self.slices.gains(period))
        counted = counted_failures(gains, gains.gained(f"{Signal.E2E_S}.count"))
        found = replace(failure_candidate(counted), culprit=self._restart_at(period))
        failed = as_count(sum(counted.kinds.values()))
        return Trouble(self.place, period, self._span_s(period), (found,), failed=failed)

    def _down(self, period: slice) -> Trouble:
        found = sentences.of_outage(came_back=bool(self.slices.restarted[period].any()))
        found = replace(found, cause=SERVER_DOWN)
        return Trouble(self.place, period, self._span_s(period), (found,))

    def _plain(self, chosen: Flags) -> PeriodTimeline:
        """A queue is the engine's own only if its speed is known."""
        queue = State.WAITING if self.normal else State.UNEXPLAINED
        queue = State.PREEMPTED if self._full_kv_share(chosen) >= 0.5 else queue
        return plain_timeline(self.slices.work.where(chosen).summed(), self._host(chosen), queue)

    def _detect(self, timeline: PeriodTimeline, restart: str | None) -> list[Candidate]:
        advice = engine_named(self.replica.engine).advice
        return detect_all(HistoryEvidence(timeline, advice, (), restart))

    def _host(self, chosen: Flags) -> HostChange:
        normal = self._is_normal & ~chosen
        return HostChange(medians_of(self.slices, chosen), medians_of(self.slices, normal))

    def _full_kv_share(self, chosen: Flags) -> float:
        """The cache is full too where one more request of the running size would not fit."""
        gauges = Signal.WAITING, Signal.RUNNING, Signal.KV_USAGE
        waiting, running, usage = (self.slices.values(one, chosen) for one in gauges)
        full = (usage >= KV_FULL) | (usage + ratio(usage, running) >= 1)
        return over(float(np.nansum(waiting[full])), float(np.nansum(waiting)))

    def _restart_at(self, period: slice) -> str | None:
        """One just before the period, or in its first slices, with what was different after it."""
        edges = self.slices.edges
        from_s, until_s = edges[max(period.start - 1, 0)], edges[min(period.start + 2, period.stop)]
        near: list[Happening] = [one for one in self.events if from_s <= one.time_s <= until_s]
        starts = [one for one in near if one.kind in (EventKind.RESTART, EventKind.START)]
        return sentences.of_restart(starts[-1], near) if starts else None

    def _flags(self, period: slice) -> Flags:
        chosen = np.zeros(len(self.slices.work), bool)
        chosen[period] = True
        return chosen

    def _span_s(self, period: slice) -> Span:
        return float(self.slices.edges[period.start]), float(self.slices.edges[period.stop])


def _goes_on(earlier: Trouble, later: Trouble) -> bool:
    before, after = earlier.found[0], later.found[0]
    if before.cause == after.cause or after.cause == State.UNEXPLAINED:
        return True
    return later.is_of_traffic or (before.cause == State.UNEXPLAINED)


def replica_histories(run: HistoryRun, span_s: Span) -> Iterator[ReplicaHistory]:
    """Those that were there within the span."""
    replaced = predecessors(run)
    for place, own in enumerate(run.scrapes):
        if own.time_s[-1] > span_s[0] and own.time_s[0] < span_s[1]:
            line = [place]
            while line[-1] in replaced and len(line) <= _MOST_PREDECESSORS:
                line.append(replaced[line[-1]])
            yield ReplicaHistory(run, place, line[1:], span_s)


def _slices(run: HistoryRun, place: int) -> Slices:
    return slice_up(run.manifest, run.manifest.replicas[place], run.scrapes[place])
