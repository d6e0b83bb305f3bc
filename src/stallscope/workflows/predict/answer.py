"""Puts the result of `predict` together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stallscope.diagnosis.load.validity import dataset_warnings
from stallscope.diagnosis.prediction.analysis import Predictor, curve_point
from stallscope.diagnosis.prediction.basis import Basis
from stallscope.diagnosis.prediction.results import PredictedStage, Prediction
from stallscope.engines.knobs import UNIFIED
from stallscope.load.options import Load
from stallscope.report.results.latency import stage_label
from stallscope.run.experiment import Change
from stallscope.workflows.simulated.setup import Changes, demand_of, prepare
from stallscope.workflows.simulated.traffic import Requested


def answer(
    basis: Basis,
    load: Load | Mapping[str, Any] | None,
    changes: Changes,
    command: Callable[[Change], str | None],
    run: str,
    fitted_on: str,
) -> Prediction:
    predictor, wanted = prepare(basis, load, changes)
    workload = wanted.plan.workload
    slo = workload.slo
    stages = tuple(predictor.stage(demand_of(predictor, wanted, s), slo) for s in workload.stages)
    # A measured point belongs on the curve only if it had this traffic and this server.
    comparable = wanted.as_recorded and predictor.settings == basis.recorded
    measured = [one for one in basis.stages if comparable and one.requests.ok]
    return Prediction(
        run=run,
        fitted_on=fitted_on,
        engine=basis.engine,
        model=basis.model,
        traffic=wanted.described(),
        own_requests=wanted.own_requests,
        recorded=basis.recorded,
        settings=predictor.settings,
        stages=stages,
        capacity=predictor.capacity(),
        slo=predictor.within_slo(slo, stages, changes.of_server, command) if slo else None,
        curve=tuple(predictor.curve()),
        measured=tuple(curve_point(one, stage_label(one)) for one in measured),
        fit=predictor.describe_fit(),
        warnings=(*_full_cache(predictor, stages), *_caveats(wanted), *predictor.caveats()),
    )


def _caveats(wanted: Requested) -> Iterator[str]:
    yield from dataset_warnings(wanted.plan.workload)
    if wanted.too_long:
        yield (
            f"Up to {wanted.too_long:.1%} of the requests are longer than the context of "
            f"{wanted.context_tokens:,.0f} tokens. They would fail, and are left out."
        )
    if wanted.assumed:
        yield f"Assumed: {' '.join(wanted.assumed)} --input-tokens and --output-tokens set them."


def _full_cache(predictor: Predictor, stages: Sequence[PredictedStage]) -> Iterator[str]:
    basis, tokens = predictor.basis, predictor.settings.kv_tokens
    counts = [stage.requests for stage in stages]
    if share := max(one.failed / (one.ok + one.failed) for one in counts):
        yield (
            f"{100 * share:.3g}% of a stage's requests would fail; its times are of the others. "
            f"The slots share a KV cache of {tokens:,} tokens, and llama.cpp ends all running "
            "requests when it is full. Raise --ctx-size; --kv-tokens predicts that."
        )
    if basis.recorded_limits.fails_when_full and UNIFIED not in basis.settings:
        yield (
            "The four slots are taken to share one KV cache, as they do without --parallel. If the "
            f"server has that flag, give --kv-tokens {4 * (basis.recorded.kv_tokens or 0)}."
        )
