"""Puts the result of `predict` together."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stallscope.diagnosis.load.validity import dataset_warnings
from stallscope.diagnosis.prediction.analysis import curve_point
from stallscope.diagnosis.prediction.basis import Basis
from stallscope.diagnosis.prediction.results import Prediction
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
        warnings=(*_caveats(wanted), *predictor.caveats()),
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
