"""Who held up one request: those in its slot, those whose prompts it sat through, and culprits."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.signals.series import Floats, Ints, Level, Total, ratio
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import QUEUES, State
from stallscope.timeline.steps.culprits import name_request
from stallscope.timeline.steps.members import NOBODY
from stallscope.timeline.steps.probed import ProbedSteps

_MOST_NAMED = 3
_LEAST_SHARE = 0.005
_OTHERS = "other clients"
# These are told request by request, whether they are findings or not.
_NAMED = QUEUES | {State.LONG_PREFILL}


class Delay(msgspec.Struct, frozen=True):
    """`request` is set if `who` is one of the load's."""

    who: str
    why: str
    seconds: float
    request: int | None = None


class Delays:
    def __init__(
        self, timeline: RequestTimeline, probed: ProbedSteps | None, found: Sequence[Candidate]
    ) -> None:
        self._timeline, self._inside = timeline, probed
        self._losses = [
            (one, timeline.lost_to(one.scenario.removed))
            for one in found
            if not one.scenario.removed & _NAMED
        ]
        admission, times = timeline.admission, timeline.times
        self._among_ok = np.cumsum(timeline.requests.ok) - 1
        self._behind_ours_s = timeline.behind_work_s(admission.past_cap_s, admission.own_slot_s)
        self._behind_others_s = timeline.behind_work_s(admission.own_slot_s, admission.slot_s)
        decoding_s = timeline.seconds[State.DECODE] + timeline.seconds[State.OTHER_CLIENT_DECODE]
        self._for_room_s = timeline.behind_work_s(admission.slot_s, times.kv_ready_s)
        self._for_room_s += timeline.while_preempted_s(decoding_s) + timeline.spent_s(
            State.RECOMPUTING
        )
        self._others_prompts_s = timeline.spent_s(State.OTHER_CLIENT_PREFILL)
        self._by_leaving = np.argsort(times.left_s)
        self._left_s = times.left_s[self._by_leaving]
        self._prompts = _OurPrompts(timeline)

    def of(self, place: int) -> list[Delay]:
        """The largest first. The request must have succeeded."""
        requests, among_ok = self._timeline.requests, self._among_ok[place]
        least_s = _LEAST_SHARE * (requests.last_s[place] - requests.scheduled_s[place])
        every = [
            self._slot(place),
            Delay(_OTHERS, "Held the slots", self._behind_others_s[among_ok]),
            Delay("the requests before it", "Filled the KV cache", self._for_room_s[among_ok]),
            *self._our_prompts(place, least_s),
            *self._others_prompts(place),
            *(Delay(x.culprit or "", x.cause, lost_s[among_ok]) for x, lost_s in self._losses),
        ]
        noticed = sorted((d for d in every if d.seconds > least_s), key=lambda d: -d.seconds)
        return [msgspec.structs.replace(d, seconds=round(float(d.seconds), 5)) for d in noticed]

    def _our_prompts(self, place: int, least_s: float) -> Iterator[Delay]:
        others, seconds = self._prompts.sat_through(place)
        for i in np.argsort(-seconds)[:_MOST_NAMED]:
            if seconds[i] > least_s:
                yield self._ours(others[i], "Read a prompt", seconds[i])
                seconds[i] = 0
        count = np.count_nonzero(seconds > 1e-6)
        yield Delay(f"{count:,} other request(s) of this load", "Read prompts", seconds.sum())

    def _ours(self, place: int, why: str, seconds: float) -> Delay:
        request = int(self._timeline.requests.id[place])
        return Delay(f"request {request}", why, seconds, request)

    def _slot(self, place: int) -> Delay:
        free_s = self._timeline.admission.own_slot_s[place]
        after = int(np.searchsorted(self._left_s, free_s))
        near = self._by_leaving[max(after - 1, 0) : after + 1]
        left = near[np.abs(self._timeline.times.left_s[near] - free_s).argmin()]
        seconds = self._behind_ours_s[self._among_ok[place]] * (left != place)
        return self._ours(left, "Held the slots, last of all", seconds)

    def _others_prompts(self, place: int) -> Iterator[Delay]:
        timeline, probed = self._timeline, self._inside
        left_s = self._others_prompts_s[self._among_ok[place]]
        if probed and left_s:
            span_s = np.array([timeline.admission.arrived_s[place], timeline.times.left_s[place]])
            steps = np.arange(*probed.periods.at(span_s) + np.array([0, 1]))
            periods = probed.periods.where(steps)
            present = periods.share(periods.clipped(*span_s).length_s)
            readers, reader = np.unique(probed.batches.prefilling[steps], return_inverse=True)
            read_s = np.bincount(
                reader, probed.seconds[State.OTHER_CLIENT_PREFILL][steps] * present
            )
            for i in np.argsort(-read_s)[:_MOST_NAMED]:
                if readers[i] != NOBODY and probed.members.owner[readers[i]] == NOBODY:
                    who = name_request(probed, timeline.requests, readers[i])
                    yield Delay(who, "Read a prompt", read_s[i])
                    left_s -= read_s[i]
        yield Delay(_OTHERS, "Read prompts", left_s)


class _OurPrompts:
    """Prompts that were read at the same time share that time by what each of them cost."""

    def __init__(self, timeline: RequestTimeline) -> None:
        self._timeline = timeline
        self._starts_s, self._ends_s = timeline.admission.started_s, timeline.times.first_s
        self._weights = ratio(timeline.prefill_s, self._ends_s - self._starts_s)
        reading = Level.of_intervals(self._starts_s, self._ends_s, self._weights)
        edges = np.union1d(timeline.edges, reading.times)
        amounts_s = timeline.seconds[State.PREFILL] + timeline.seconds[State.LONG_PREFILL]
        spent = Total.of_slices(timeline.edges, amounts_s).per_slice(edges)
        self._per_weight = Total.of_slices(edges, ratio(spent, reading.at(edges[:-1])))
        self._order = np.argsort(self._starts_s)
        self._begun_s = self._starts_s[self._order]
        self._all_read_s = np.maximum.accumulate(self._ends_s[self._order])

    def sat_through(self, place: int) -> tuple[Ints, Floats]:
        """Whose, and for how long: outside its own prefill and its wait for a slot and room."""
        room_s, left_s = self._timeline.times.kv_ready_s[place], self._timeline.times.left_s[place]
        others = self._order[
            self._all_read_s.searchsorted(room_s) : self._begun_s.searchsorted(left_s)
        ]
        seconds: Floats = np.zeros(len(others))
        for span_s in (room_s, self._starts_s[place]), (self._ends_s[place], left_s):
            overlap_s = self._starts_s[others].clip(*span_s), self._ends_s[others].clip(*span_s)
            seconds += self._weights[others] * self._per_weight.between(*overlap_s)
        return others, seconds
