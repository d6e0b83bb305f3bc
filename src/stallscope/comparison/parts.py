"""A mean request's time, as steps and prefills times what each costs, and as losses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeVar

import numpy as np

from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.results import Diagnosis
from stallscope.run.manifest import Option, Server
from stallscope.run.model import ModelShape
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.series import ratio
from stallscope.timeline.costs.booking import PREFILLS
from stallscope.timeline.costs.phases import PhaseCost, decode_steps
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import ENGINE_STATES, State

_Key = TypeVar("_Key")
_OWN_WORK = (State.DECODE, *PREFILLS)


@dataclass(frozen=True)
class Work:
    """Decode steps, or prefills. A request sits through so many `queued`, and so many `running`.

    `size` is the sequences of a step, or the tokens of a prompt.
    """

    terms_ms: dict[str, float]
    queued: float
    running: float
    size: float

    @property
    def each_ms(self) -> float:
        return sum(self.terms_ms.values())


@dataclass(frozen=True)
class Setup:
    """What may be blamed. `fields` are those of the requests, with their values.

    `resolved` is what the engine's log says it chose.
    """

    server: Server
    model: ModelShape | None = None
    fields: frozenset[tuple[str, float | bool | None]] = frozenset()
    resolved: tuple[Option, ...] = ()


@dataclass(frozen=True)
class Parts:
    """`work` is decode and prefill. With several engines there is none, and `states_ms` has all."""

    request_ms: float
    states_ms: dict[State, float]
    work: tuple[Work, ...]
    setup: Setup
    on_gpu: bool = False
    has_stacks: bool = False


def parts_of(analysis: Analysis, diagnosis: Diagnosis) -> Parts:
    manifest, seen = analysis.run.manifest, analysis.seen
    fields = (item for spec in manifest.workload.classes for item in spec.sampling.items())
    setup = Setup(manifest.server, manifest.model, frozenset(fields))
    each_ms = 1000 / max(sum(stage.requests.ok for stage in diagnosis.stages), 1)
    if not seen:
        states_ms = add([{line.state: line.seconds * each_ms} for line in diagnosis.budget])
        return Parts(sum(states_ms.values()), states_ms, (), setup)
    timeline, (decode, prefill) = seen.account.before, seen.account.phases
    requests, admission, times = timeline.requests, timeline.admission, timeline.times
    states_s = {s: timeline.spent_s(s).sum() for s in ENGINE_STATES if s not in _OWN_WORK}
    outside_s = {state: timeline.in_frontend_s(state).sum() for state in times.frontend_s}
    ways_s = (admission.arrived_s - requests.sent_s + requests.last_s - times.left_s)[requests.ok]
    outside_s[State.TRANSIT] = ways_s.sum() - sum(outside_s.values())
    outside_s[State.UNSENT] = (requests.sent_s - requests.scheduled_s)[requests.ok].sum()
    work = (
        _work(timeline, decode, [State.DECODE], decode_steps(timeline)[1]),
        _work(timeline, prefill, PREFILLS, float(prompt_sizes(requests).mean())),
    )
    states_ms = {state: s * each_ms for state, s in add([states_s, outside_s]).items()}
    sampled = seen.account.samples is not None
    return Parts(timeline.total_s * each_ms, states_ms, work, setup, timeline.on_gpu, sampled)


def mean_parts(each: Sequence[Parts]) -> Parts:
    """Of a side's runs."""

    def mean(rows: Sequence[Mapping[_Key, float]]) -> dict[_Key, float]:
        return {key: total / len(rows) for key, total in add(rows).items()}

    work = tuple(
        Work(
            mean([one.terms_ms for one in runs]),
            *(fmean(getattr(one, name) for one in runs) for name in ("queued", "running", "size")),
        )
        for runs in zip(*(one.work for one in each), strict=False)
    )
    return replace(
        each[0],
        request_ms=fmean(one.request_ms for one in each),
        states_ms=mean([one.states_ms for one in each]),
        work=work,
    )


def add(rows: Sequence[Mapping[_Key, float]]) -> dict[_Key, float]:
    totals: dict[_Key, float] = defaultdict(float)
    for row in rows:
        for key, value in row.items():
            totals[key] += float(value)
    return dict(totals)


def _work(timeline: RequestTimeline, cost: PhaseCost, states: Sequence[State], size: float) -> Work:
    admission, times = timeline.admission, timeline.times
    # Other requests' decode steps before the first token are a wait, and their prefills are not.
    until_s = times.first_s if State.DECODE in states else admission.slot_s
    queued_s, running_s = (
        np.sum([timeline.spent_s(state, span) for state in states])
        / max(len(timeline.request_s), 1)
        for span in ((admission.arrived_s, until_s), (until_s, times.left_s))
    )
    terms_ms = {term: 1000 * s for term, s in cost.terms_s.items()}
    queued, running = ratio([queued_s, running_s], cost.seconds).tolist()
    return Work(terms_ms, queued, running, size)
