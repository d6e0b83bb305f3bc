"""The stages of `--find-max-rate`, each chosen from the run so far."""

from contextlib import suppress

from msgspec import structs

from stallscope.diagnosis.prediction.analysis import TRUSTED_ERROR
from stallscope.errors import InputError
from stallscope.load.options import MAX_RATE_PER_S
from stallscope.load.plan import Plan
from stallscope.load.slo import LEAST_STRIDE, next_rate, search_stage
from stallscope.run.manifest import Slo, Stage
from stallscope.run.reader import Run
from stallscope.signals.goodput import enough_requests
from stallscope.signals.latency import searched_rates, summarise_stages
from stallscope.signals.requests import read_requests
from stallscope.workflows.simulated.setup import Changes, prepare, read_load

_MOST_STAGES = 16
_LONG = 10
# Times the highest rate that has not failed: the most that is tried, and the most for a long stage.
_FURTHEST, _NEAR = 3, 2


def next_stage(run: Run, plan: Plan) -> Stage | None:
    """Stages are judged just as the result will judge them."""
    first, slo = plan.workload.stages[0], plan.workload.slo
    assert slo
    stages = summarise_stages(run, *read_requests(run))
    met_at = searched_rates(slo, stages)
    borne = max(
        (s.rate_per_s or 0 for s in stages if met_at.get(s.rate_per_s or 0, True)), default=0
    )
    predicted, is_trusted = _predicted(run, slo)
    held = [stage for stage in stages if met_at.get(stage.rate_per_s or 0)]
    best = max(held, key=lambda stage: stage.rate_per_s or 0, default=None)
    # Near saturation a short stage may pass by the luck of its arrivals, where a long one fails.
    is_short = best and best.requests.ok < _LONG * enough_requests(slo)
    if (
        best
        and is_short
        and is_trusted
        and (predicted or 0) < LEAST_STRIDE * (best.rate_per_s or 0)
    ):
        return None
    guess = predicted or (None if met_at else first.rate_per_s)
    # A prediction from small batches may be far too high, and a long overload takes long to drain.
    guess = min(guess, _FURTHEST * borne) if guess and borne else guess
    if len(stages) == _MOST_STAGES or not (rate := next_rate(met_at, MAX_RATE_PER_S, guess)):
        return None
    if borne and rate > _NEAR * borne:
        return structs.replace(first, rate_per_s=rate)
    return search_stage(first, slo, rate, enough_requests(slo))


def _predicted(run: Run, slo: Slo) -> tuple[float | None, bool]:
    """And whether the simulation explains the run. Answers of one token give nothing to fit."""
    with suppress(InputError):
        predictor, _ = prepare(read_load(run), None, Changes())
        rate = predictor.greatest_rate(slo)
        return rate, bool(rate) and abs(predictor.replay_error) <= TRUSTED_ERROR
    return None, False
