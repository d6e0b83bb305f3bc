"""Plays a run's own requests on its fitted server, to check the fit and to correct it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stallscope.diagnosis.prediction.basis import Basis
from stallscope.diagnosis.prediction.simulation import Demand, Server
from stallscope.run.manifest import Stage
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Floats, Ints, Level, groups
from stallscope.whatif.fitted.model import StepModel
from stallscope.whatif.jobs import Job

_MOST_REPLAYED, _MOST_FOR_API_SERVER = 20_000, 4000
# Fewer requests at once do not show what an API server can pass on.
_MANY = 128
_API_FACTORS = 2 ** (np.arange(-2, 9) / 8)
_PERIOD_NOISE, _API_FACTOR_SD = 0.05, 0.4


@dataclass(frozen=True)
class _Sent:
    """A stage's requests in the order of sending, and the busy period of each."""

    requests: Requests
    period: Ints
    demand: Demand

    def replayed_s(self, basis: Basis, model: StepModel) -> Floats:
        played = Server(basis, model, basis.recorded).serve(self.demand).requests
        return played.last_s - played.sent_s

    @property
    def took_s(self) -> Floats:
        return self.requests.last_s - self.requests.sent_s

    def crowded_periods(self) -> list[Ints]:
        sent_s = self.requests.sent_s
        at_once = Level.of_intervals(sent_s, self.requests.last_s).at(sent_s)
        return [rows for rows in groups(self.period).values() if at_once[rows].max() >= _MANY]


def own_load_error(basis: Basis) -> float:
    """The median relative error of a request's time. The basis must be of a load."""
    stages = _stages(basis, _MOST_REPLAYED)
    ratios = [sent.replayed_s(basis, basis.fit.model) / sent.took_s for sent in stages]
    return float(np.median(np.concatenate(ratios))) - 1


def with_api_server_work(basis: Basis) -> Basis:
    """Scales the API server's work until the run's largest batches take as long as they did.

    An API server that falls behind passes first tokens on in groups, and the fit takes some of
    that time for prefill steps."""
    stages = [(sent, sent.crowded_periods()) for sent in _stages(basis, _MOST_FOR_API_SERVER)]
    if not (stages := [(sent, periods) for sent, periods in stages if periods]):
        return basis

    def misfit(factor: float) -> float:
        model, errors = basis.fit.model.with_api_work(factor), []
        for sent, periods in stages:
            replayed_s = sent.replayed_s(basis, model)
            errors += [replayed_s[rows].sum() / sent.took_s[rows].sum() for rows in periods]
        scaled = np.append(np.log(errors) / _PERIOD_NOISE, np.log(factor) / _API_FACTOR_SD)
        return float(scaled @ scaled)

    model = basis.fit.model.with_api_work(min(_API_FACTORS.tolist(), key=misfit))
    return replace(basis, fit=replace(basis.fit, model=model))


def _stages(basis: Basis, most: int) -> Iterator[_Sent]:
    assert basis.requests is not None and basis.manifest
    for number, stage in enumerate(basis.manifest.workload.stages):
        own = basis.requests.where(basis.requests.stage == number)
        if len(own := own.where(np.argsort(own.sent_s)[:most])):
            yield _as_sent(own, stage, basis.context_tokens(basis.recorded))


def _as_sent(own: Requests, stage: Stage, context_tokens: float) -> _Sent:
    """Outside a closed loop, busy periods are moved apart. A request that found the server idle
    may have been sent because the last had ended, and a small error would then grow to a queue."""
    closed = stage.closed_loop and not own.turn.any()
    ended_s = np.append(-np.inf, np.maximum.accumulate(own.last_s)[:-1])
    period = np.cumsum(own.sent_s >= ended_s, dtype=np.int64)
    prompts = np.minimum(prompt_sizes(own), context_tokens)
    columns = (
        own.sent_s + (own.last_s - own.sent_s).max() * period * (not closed),
        (np.rint(own.tokens / own.choices) - 1).clip(min=0).astype(int),
        own.choices,
        prompts.astype(int),
        np.minimum(np.nan_to_num(own.cached_tokens), prompts - 1).astype(int),
    )
    jobs = [
        Job(at_s, 0, 0, 0, steps, sequences=choices, prompt_tokens=prompt, cached_tokens=cached)
        for at_s, steps, choices, prompt, cached in zip(*(c.tolist() for c in columns), strict=True)
    ]
    as_sent = Stage(stage.concurrency) if closed else Stage(None, trace_speed=1.0)
    return _Sent(own, period, Demand(as_sent, jobs, [""] * len(jobs)))
