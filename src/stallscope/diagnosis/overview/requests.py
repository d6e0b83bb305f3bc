"""The requests that a page shows, each with its own budget."""

from collections.abc import Collection, Iterator, Sequence

import msgspec
import numpy as np

from stallscope.diagnosis.overview.delays import Delay, Delays
from stallscope.diagnosis.overview.lanes import Axis
from stallscope.signals.packing import Lanes
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, Ints, groups
from stallscope.timeline.budget import Phase, request_budgets
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

FAILED, WHOLE = "failed", "whole answer"

_SAMPLE, _OF_EACH_WORST = 1200, 200
_LEAST_SHARE = 0.001
# What the client's own clock tells apart, before the answer.
_UNDIAGNOSED = ("client", "first token")
_PHASES = (Phase.CLIENT, Phase.OUTSIDE, Phase.QUEUE, Phase.PREFILL, Phase.DECODE, Phase.OUTSIDE)

Part = tuple[str, float, float]


class RequestView(msgspec.Struct, frozen=True):
    """`parts` are its phases with their starts and ends. `budget` has phase, state and seconds.

    `row` counts within its `band`.
    """

    id: int
    band: int
    row: int
    parts: list[Part]
    class_name: str
    failure: str
    prompt_tokens: int | None
    tokens: int
    ttft_s: float | None
    longest_gap_s: float | None
    budget: Sequence[tuple[str, str, float]] = ()
    delays: Sequence[Delay] = ()


def choose(load: Requests, ended_s: Floats, named_ids: Collection[int | None]) -> Ints:
    """An even sample, the worst by each measure, and those with `named_ids`."""
    measures = (ended_s - load.scheduled_s, load.first_s - load.scheduled_s, load.longest_gap_s)
    worst = [np.argsort(-np.nan_to_num(measure))[:_OF_EACH_WORST] for measure in measures]
    sample = np.linspace(0, len(load) - 1, _SAMPLE).astype(np.int64)
    named = np.flatnonzero(np.isin(load.id, [one for one in named_ids if one is not None]))
    return np.unique(
        np.concatenate([sample, named, np.flatnonzero(~load.ok)[:_OF_EACH_WORST], *worst])
    )


def client_view(
    axis: Axis, load: Requests, ended_s: Floats, chosen: Ints, bands: Ints
) -> list[RequestView]:
    """As the client saw them. `bands` has one for each request of the load."""
    rows = np.zeros(len(load), np.int64)
    for own in (chosen[places] for places in groups(bands[chosen]).values()):
        rows[own] = Lanes().place(load.scheduled_s[own], ended_s[own])
    first_s = np.where(np.isnan(load.first_s) | load.whole, load.sent_s, load.first_s)
    last_s = np.where(load.answered, load.last_s, load.sent_s)
    marks_s = np.array([load.scheduled_s, load.sent_s, first_s, last_s, ended_s])
    names = {False: (*_UNDIAGNOSED, "decode", FAILED), True: (*_UNDIAGNOSED, WHOLE, FAILED)}
    return [
        RequestView(
            id=int(load.id[i]),
            band=int(bands[i]),
            row=int(rows[i]),
            parts=list(_parts(names[bool(load.whole[i])], axis.place(marks_s[:, i]))),
            class_name=load.class_name[i],
            failure=load.failure[i],
            prompt_tokens=int(load.prompt_tokens[i]) if load.prompt_tokens[i] >= 0 else None,
            tokens=int(load.tokens[i]),
            ttft_s=_known(load.first_s[i] - load.scheduled_s[i]),
            longest_gap_s=_known(load.longest_gap_s[i]),
        )
        for i in chosen
    ]


def with_budgets(
    shown: list[RequestView], axis: Axis, timeline: RequestTimeline, delays: Delays
) -> Iterator[RequestView]:
    """Those that succeeded on this engine, with its phases, their budgets and their delays."""
    requests, admission = timeline.requests, timeline.admission
    budgets, served = request_budgets(timeline), np.flatnonzero(requests.ok)
    ids, times = requests.id[served], timeline.times
    inner_s = admission.past_cap_s, admission.started_s, times.first_s, times.left_s
    marks_s = np.array([requests.scheduled_s, requests.sent_s, *inner_s, requests.last_s])
    names, preempted = list(map(str, _PHASES)), times.preempted
    among, preemptions = {int(id_): n for n, id_ in enumerate(ids)}, groups(preempted.owner)
    for request in shown:
        if (among_ok := among.get(request.id)) is None:
            yield request
            continue
        own_s = marks_s[:, served[among_ok]]
        budget = [
            (phase.value, state.value, round(float(seconds[among_ok]), 5))
            for (phase, state), seconds in budgets.items()
            if seconds[among_ok] >= _LEAST_SHARE * (own_s[-1] - own_s[0])
        ]
        out = preempted.where(preemptions.get(served[among_ok], np.zeros(0, np.int64)))
        # Each preemption cuts the decode in two.
        cuts_s = np.sort(np.append(out.start_s, out.end_s)).clip(*own_s[4:6])
        parts = [*names[:5], *[State.PREEMPTED.value, names[4]] * len(out), names[5]]
        yield msgspec.structs.replace(
            request,
            parts=list(_parts(parts, axis.place(np.insert(own_s, 5, cuts_s)))),
            budget=sorted(budget, key=lambda line: names.index(line[0])),
            delays=delays.of(served[among_ok]),
        )


def _parts(names: Sequence[str], marks_s: list[float]) -> Iterator[Part]:
    parts = list(zip(names, marks_s, marks_s[1:], strict=False))
    yield from [part for part in parts if part[2] > part[1]] or parts[:1]


def _known(seconds: float) -> float | None:
    return None if np.isnan(seconds) else round(float(seconds), 5)
