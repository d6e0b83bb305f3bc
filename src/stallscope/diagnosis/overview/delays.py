"""What delayed one request: the queue, other requests' prefills, and the engine's losses.

Together they are all of its budget but its own work and its transit.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.signals.series import Floats, Ints, Level, Total, ratio
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import ENGINE_STATES, WORK, State
from stallscope.timeline.steps.culprits import name_request
from stallscope.timeline.steps.members import NOBODY
from stallscope.timeline.steps.probed import ProbedSteps
from stallscope.units import counted

_MOST_NAMED = 3
_LEAST_SHARE = 0.005
_OTHERS = "other clients"
# These are listed by whose they are.
_NAMED = frozenset({*WORK, State.OTHER_CLIENT_PREFILL, State.RECOMPUTING})
_OUTSIDE = frozenset({State.UNSENT, State.CAPPED, State.BUFFERED})


class Delay(msgspec.Struct, frozen=True):
    """`request` is set if `who` is one of the load's. Without `seconds`, it cannot be timed."""

    who: str
    why: str
    seconds: float
    request: int | None = None


class Delays:
    def __init__(
        self, timeline: RequestTimeline, probed: ProbedSteps | None, found: Sequence[Candidate]
    ) -> None:
        self._timeline, self._probed = timeline, probed
        self._losses = list(_losses(timeline, found))
        # Such as a slow replica or an uneven router.
        self._untimed = [
            Delay(x.culprit or "", x.cause, 0) for x in found if not x.scenario.removed
        ]
        admission, times = timeline.admission, timeline.times
        self._among_ok = np.cumsum(timeline.requests.ok) - 1
        self._behind_ours_s = timeline.behind_work_s(admission.past_cap_s, admission.own_slot_s)
        self._behind_others_s = timeline.behind_work_s(admission.own_slot_s, admission.slot_s)
        decoding_s = timeline.seconds[State.DECODE] + timeline.seconds[State.OTHER_CLIENT_DECODE]
        self._for_kv_s = timeline.behind_work_s(admission.slot_s, times.kv_ready_s)
        self._for_kv_s += timeline.while_preempted_s(decoding_s) + timeline.spent_s(
            State.RECOMPUTING
        )
        self._for_step_s = Total.of_slices(timeline.edges, decoding_s).between(
            times.kv_ready_s, admission.started_s
        )
        self._others_prefill_s = timeline.spent_s(State.OTHER_CLIENT_PREFILL)
        self._by_leaving = np.argsort(times.left_s)
        self._left_s = times.left_s[self._by_leaving]
        self._prefills = _OurPrefills(timeline)

    def of(self, place: int) -> list[Delay]:
        """The largest first. The request must have succeeded."""
        requests, among_ok = self._timeline.requests, self._among_ok[place]
        least_s = _LEAST_SHARE * (requests.last_s[place] - requests.scheduled_s[place])
        every = [
            self._slot(place),
            Delay(_OTHERS, "Queued for a slot", self._behind_others_s[among_ok]),
            Delay("earlier requests", "Waited for KV cache blocks", self._for_kv_s[among_ok]),
            Delay("the running batch", "Waited for a step", self._for_step_s[place]),
            *self._our_prefills(place, least_s),
            *self._others_prefills(place, least_s),
            *(Delay(who, why, lost_s[among_ok]) for who, why, lost_s in self._losses),
        ]
        noticed = sorted((d for d in every if d.seconds > least_s), key=lambda d: -d.seconds)
        small_s = [delay.seconds for delay in every if 0 < delay.seconds <= least_s]
        if sum(small_s) > least_s:
            noticed.append(Delay("", counted(len(small_s), "smaller delay"), sum(small_s)))
        return [
            msgspec.structs.replace(d, seconds=round(float(d.seconds), 5))
            for d in (*noticed, *self._untimed)
        ]

    def _our_prefills(self, place: int, least_s: float) -> Iterator[Delay]:
        others, seconds = self._prefills.overlapping(place)
        # Where the clocks disagree, a prefill lies outside its own request's phase.
        unowned_s = self._prefills.total_s(place) - seconds.sum()
        for i in np.argsort(-seconds)[:_MOST_NAMED]:
            if seconds[i] > least_s:
                yield self._ours(others[i], "Stalled by its prefill", seconds[i])
                seconds[i] = 0
        count = int(np.count_nonzero(seconds > 1e-6))
        who = f"{counted(count, 'other request')} of this load"
        yield Delay(who, "Stalled by their prefills", seconds.sum())
        yield Delay("other requests of this load", "Stalled by their prefills", unowned_s)

    def _ours(self, place: int, why: str, seconds: float) -> Delay:
        request = int(self._timeline.requests.id[place])
        return Delay(f"request {request}", why, seconds, request)

    def _slot(self, place: int) -> Delay:
        free_s = self._timeline.admission.own_slot_s[place]
        after = int(np.searchsorted(self._left_s, free_s))
        near = self._by_leaving[max(after - 1, 0) : after + 1]
        left = near[np.abs(self._timeline.times.left_s[near] - free_s).argmin()]
        seconds = self._behind_ours_s[self._among_ok[place]]
        if left == place:
            return Delay("earlier requests", "Queued for a slot", seconds)
        return self._ours(left, "Queued until it freed a slot", seconds)

    def _others_prefills(self, place: int, least_s: float) -> Iterator[Delay]:
        timeline, probed = self._timeline, self._probed
        left_s = self._others_prefill_s[self._among_ok[place]]
        if probed and left_s:
            span_s = np.array([timeline.admission.arrived_s[place], timeline.times.left_s[place]])
            steps = np.arange(*probed.periods.at(span_s) + np.array([0, 1]))
            periods = probed.periods.where(steps)
            present = periods.share(periods.clipped(*span_s).length_s)
            sequences, index = np.unique(probed.batches.prefilling[steps], return_inverse=True)
            prefill_s = np.bincount(
                index, probed.seconds[State.OTHER_CLIENT_PREFILL][steps] * present
            )
            for i in np.argsort(-prefill_s)[:_MOST_NAMED]:
                foreign = sequences[i] != NOBODY and probed.members.owner[sequences[i]] == NOBODY
                if foreign and prefill_s[i] > least_s:
                    who = name_request(probed, timeline.requests, sequences[i])
                    yield Delay(who, "Stalled by its prefill", prefill_s[i])
                    left_s -= prefill_s[i]
        yield Delay(_OTHERS, "Stalled by their prefills", left_s)


def _losses(
    timeline: RequestTimeline, found: Sequence[Candidate]
) -> Iterator[tuple[str, str, Floats]]:
    """Who, why and for how long. What is no finding goes by its state, as in the budget."""
    outside = _OUTSIDE.union(timeline.times.frontend_s)
    lost_s = {state: timeline.lost_s(state) for state in outside.union(ENGINE_STATES) - _NAMED}
    for one in found:
        if own_s := [lost_s.pop(state) for state in sorted(one.scenario.removed & set(lost_s))]:
            yield one.culprit or "", one.cause, np.sum(own_s, axis=0)
    yield from (("no finding", s.value, each) for s, each in sorted(lost_s.items()) if each.any())


class _OurPrefills:
    """Prefills that ran at the same time share that time by what each of them cost."""

    def __init__(self, timeline: RequestTimeline) -> None:
        self._times = timeline.times
        self._starts_s, self._ends_s = timeline.admission.started_s, timeline.times.first_s
        self._unbuffered_s = timeline.unbuffered_s
        # Prompts that added nothing to a step's cost still made it a prefill, and share it evenly.
        self._weights = ratio(timeline.prefill_s, self._ends_s - self._starts_s).clip(min=1e-3)
        prefilling = Level.of_intervals(self._starts_s, self._ends_s, self._weights)
        edges = np.union1d(timeline.edges, prefilling.times)
        amounts_s = timeline.seconds[State.PREFILL] + timeline.seconds[State.LONG_PREFILL]
        self._spent = Total.of_slices(timeline.edges, amounts_s)
        spent = self._spent.per_slice(edges)
        self._per_weight = Total.of_slices(edges, ratio(spent, prefilling.at(edges[:-1])))
        self._order = np.argsort(self._starts_s)
        self._begun_s = self._starts_s[self._order]
        self._all_done_s = np.maximum.accumulate(self._ends_s[self._order])

    def total_s(self, place: int) -> float:
        return float(sum(self._spent.between(*span_s) for span_s in self._exposed_s(place)))

    def overlapping(self, place: int) -> tuple[Ints, Floats]:
        """Whose, and for how long."""
        (from_s, _), (_, until_s) = spans_s = self._exposed_s(place)
        others = self._order[
            self._all_done_s.searchsorted(from_s) : self._begun_s.searchsorted(until_s)
        ]
        seconds: Floats = np.zeros(len(others))
        for span_s in spans_s:
            overlap_s = self._starts_s[others].clip(*span_s), self._ends_s[others].clip(*span_s)
            seconds += self._weights[others] * self._per_weight.between(*overlap_s)
        return others, seconds

    def _exposed_s(self, place: int) -> list[tuple[float, float]]:
        """A request's time outside its own prefill, its wait for a slot and KV cache, and the time
        for which a buffer held its tokens."""
        before_s = self._times.kv_ready_s[place], self._starts_s[place]
        return [before_s, (self._unbuffered_s[place], self._times.left_s[place])]
