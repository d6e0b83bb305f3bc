"""The requests that a page shows, each with its own budget."""

from collections.abc import Collection, Iterator, Sequence

import msgspec
import numpy as np

from stallscope.diagnosis.overview.delays import Delay, Delays
from stallscope.diagnosis.overview.lanes import Axis
from stallscope.signals.packing import Lanes
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, Ints
from stallscope.timeline.budget import Phase, request_budgets
from stallscope.timeline.requests import RequestTimeline

FAILED = "failed"

_SAMPLE, _OF_EACH_WORST = 1200, 200
_LEAST_SHARE = 0.001
# All that the client's own clock tells apart.
_UNDIAGNOSED = ("client", "first token", "decode")

Part = tuple[str, float, float]


class RequestView(msgspec.Struct, frozen=True):
    """`parts` are its phases with their starts and ends. `budget` has phase, state and seconds."""

    id: int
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


def client_view(axis: Axis, load: Requests, ended_s: Floats, chosen: Ints) -> list[RequestView]:
    """As the client saw them."""
    rows = Lanes().place(load.scheduled_s[chosen], ended_s[chosen]).tolist()
    first_s, last_s = (np.where(load.answered, s, load.sent_s) for s in (load.first_s, load.last_s))
    marks_s = np.array([load.scheduled_s, load.sent_s, first_s, last_s, ended_s])
    return [
        RequestView(
            id=int(load.id[i]),
            row=row,
            parts=list(_parts((*_UNDIAGNOSED, FAILED), axis.place(marks_s[:, i]))),
            class_name=load.class_name[i],
            failure=load.failure[i],
            prompt_tokens=int(load.prompt_tokens[i]) if load.prompt_tokens[i] >= 0 else None,
            tokens=int(load.tokens[i]),
            ttft_s=_known(load.first_s[i] - load.scheduled_s[i]),
            longest_gap_s=_known(load.longest_gap_s[i]),
        )
        for i, row in zip(chosen, rows, strict=True)
    ]


def with_budgets(
    shown: list[RequestView], axis: Axis, timeline: RequestTimeline, delays: Delays
) -> Iterator[RequestView]:
    """Those that succeeded, with the engine's phases, their budgets and their delays."""
    requests, admission = timeline.requests, timeline.admission
    budgets, served = request_budgets(timeline), np.flatnonzero(requests.ok)
    ids, times = requests.id[served], timeline.times
    inner_s = admission.past_cap_s, admission.started_s, times.first_s, times.left_s
    marks_s = np.array([requests.scheduled_s, requests.sent_s, *inner_s, requests.last_s])
    names = [*map(str, Phase), Phase.OUTSIDE.value]
    for request in shown:
        if request.failure:
            yield request
            continue
        among_ok = int(ids.searchsorted(request.id))
        own_s = marks_s[:, served[among_ok]]
        budget = [
            (phase.value, state.value, round(float(seconds[among_ok]), 5))
            for (phase, state), seconds in budgets.items()
            if seconds[among_ok] >= _LEAST_SHARE * (own_s[-1] - own_s[0])
        ]
        yield msgspec.structs.replace(
            request,
            parts=list(_parts(names, axis.place(own_s))),
            budget=sorted(budget, key=lambda line: names.index(line[0])),
            delays=delays.of(served[among_ok]),
        )


def _parts(names: Sequence[str], marks_s: list[float]) -> Iterator[Part]:
    parts = list(zip(names, marks_s, marks_s[1:], strict=False))
    yield from [part for part in parts if part[2] > part[1]] or parts[:1]


def _known(seconds: float) -> float | None:
    return None if np.isnan(seconds) else round(float(seconds), 5)
