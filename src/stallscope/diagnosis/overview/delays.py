"""Who held up one request: those in its slot, those whose prompts it sat through, and culprits."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from stallscope.diagnosis.overview.moments import Loss
from stallscope.signals.series import Floats, Ints, Level, Total, ratio
from stallscope.timeline.budget import sat_out_s, spent_s, waiting_on_work_s
from stallscope.timeline.steps.culprits import name_request
from stallscope.timeline.steps.members import NOBODY
from stallscope.timeline.steps.probed import Inside
from stallscope.timeline.timeline import Activity, Timeline
from stallscope.whatif.replay import Fix

_MOST_NAMED = 3
_LEAST_SHARE = 0.005
_OTHERS = "other clients"
# These are told request by request, whether they are findings or not.
_NAMED = Fix.NO_LONG_PROMPTS | Fix.ENOUGH_SLOTS | Fix.ENOUGH_KV


class Delay(msgspec.Struct, frozen=True):
    """`request` is set if `who` is one of the load's."""

    who: str
    why: str
    seconds: float
    request: int | None = None


class Delays:
    def __init__(self, timeline: Timeline, inside: Inside | None, losses: Sequence[Loss]) -> None:
        self._timeline, self._inside = timeline, inside
        self._losses = [loss for loss in losses if not loss.fix & _NAMED]
        admission, stay = timeline.admission, timeline.stay
        self._among_ok = np.cumsum(timeline.requests.ok) - 1
        self._behind_ours_s = waiting_on_work_s(timeline, admission.through_s, admission.own_slot_s)
        self._behind_others_s = waiting_on_work_s(timeline, admission.own_slot_s, admission.slot_s)
        decoding_s = timeline.seconds[Activity.DECODE] + timeline.seconds[Activity.OTHERS_DECODE]
        self._for_room_s = waiting_on_work_s(timeline, admission.slot_s, stay.room_s)
        self._for_room_s += sat_out_s(timeline, decoding_s) + spent_s(
            timeline, Activity.RECOMPUTING
        )
        self._others_prompts_s = spent_s(timeline, Activity.OTHERS_PREFILL)
        self._by_leaving = np.argsort(stay.left_s)
        self._left_s = stay.left_s[self._by_leaving]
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
            *(Delay(x.culprit or "", x.cause, x.lost_s[among_ok]) for x in self._losses),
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
        left = near[np.abs(self._timeline.stay.left_s[near] - free_s).argmin()]
        seconds = self._behind_ours_s[self._among_ok[place]] * (left != place)
        return self._ours(left, "Held the slots, last of all", seconds)

    def _others_prompts(self, place: int) -> Iterator[Delay]:
        timeline, inside = self._timeline, self._inside
        left_s = self._others_prompts_s[self._among_ok[place]]
        if inside and left_s:
            span_s = np.array([timeline.admission.arrived_s[place], timeline.stay.left_s[place]])
            steps = np.arange(*inside.periods.at(span_s) + np.array([0, 1]))
            begin_s, end_s = inside.periods.begin_s[steps], inside.periods.end_s[steps]
            present = ratio(end_s.clip(*span_s) - begin_s.clip(*span_s), end_s - begin_s)
            readers, reader = np.unique(inside.batches.reader[steps], return_inverse=True)
            read_s = np.bincount(reader, inside.seconds[Activity.OTHERS_PREFILL][steps] * present)
            for i in np.argsort(-read_s)[:_MOST_NAMED]:
                if readers[i] != NOBODY and inside.members.owner[readers[i]] == NOBODY:
                    who = name_request(inside, timeline.requests, readers[i])
                    yield Delay(who, "Read a prompt", read_s[i])
                    left_s -= read_s[i]
        yield Delay(_OTHERS, "Read prompts", left_s)


class _OurPrompts:
    """Prompts that were read at the same time share that time by what each of them cost."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._starts_s, self._ends_s = timeline.admission.started_s, timeline.stay.first_s
        self._weights = ratio(timeline.prefill_s, self._ends_s - self._starts_s)
        reading = Level.of_intervals(self._starts_s, self._ends_s, self._weights)
        edges = np.union1d(timeline.edges, reading.times)
        amounts_s = timeline.seconds[Activity.PREFILL] + timeline.seconds[Activity.LONG_PREFILL]
        spent = Total.of_slices(timeline.edges, amounts_s).per_slice(edges)
        self._per_weight = Total.of_slices(edges, ratio(spent, reading.at(edges[:-1])))
        self._order = np.argsort(self._starts_s)
        self._begun_s = self._starts_s[self._order]
        self._all_read_s = np.maximum.accumulate(self._ends_s[self._order])

    def sat_through(self, place: int) -> tuple[Ints, Floats]:
        """Whose, and for how long: outside its own prefill and its wait for a slot and room."""
        room_s, left_s = self._timeline.stay.room_s[place], self._timeline.stay.left_s[place]
        others = self._order[
            self._all_read_s.searchsorted(room_s) : self._begun_s.searchsorted(left_s)
        ]
        seconds: Floats = np.zeros(len(others))
        for span_s in (room_s, self._starts_s[place]), (self._ends_s[place], left_s):
            overlap_s = self._starts_s[others].clip(*span_s), self._ends_s[others].clip(*span_s)
            seconds += self._weights[others] * self._per_weight.between(*overlap_s)
        return others, seconds
