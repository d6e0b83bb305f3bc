"""Finds the document of a result whose kind the caller need not know."""

from dataclasses import replace

from stallscope.comparison.experiment_results import DryRun, Experiment, ProvedDiagnosis
from stallscope.comparison.regression_results import Bisection, Gate
from stallscope.comparison.results import Comparison
from stallscope.diagnosis.history.results import HistoryDiagnosis
from stallscope.diagnosis.overview.build import Overview
from stallscope.diagnosis.prediction.results import Prediction
from stallscope.diagnosis.results import Measurement
from stallscope.diagnosis.storage import Storage
from stallscope.diagnosis.trace.results import TraceDiagnosis
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.floors.results import Oversized, Roofline
from stallscope.report.document import Document, Section
from stallscope.report.results import (
    comparison,
    experiment,
    history,
    load,
    prediction,
    proof,
    regression,
    roofline,
    storage,
    trace,
    tuning,
    watch,
)
from stallscope.tuning.results import Tuning

Result = (
    Measurement
    | TraceDiagnosis
    | Comparison
    | Experiment
    | Tuning
    | Roofline
    | Oversized
    | Storage
    | Bisection
    | Gate
    | Prediction
)


def document_of(
    result: Result | DryRun, conditions: Section | None = None, overview: Overview | None = None
) -> Document:
    """`conditions` and `overview` come from the run: a result does not hold them."""
    document = _build(result, overview)
    return replace(document, body=[*document.body, conditions]) if conditions else document


def _build(result: Result | DryRun, overview: Overview | None) -> Document:
    match result:
        case HistoryDiagnosis():
            return history.document(result)
        case WatchDiagnosis():
            return watch.document(result)
        case ProvedDiagnosis():
            return proof.document(result, overview)
        case Measurement():
            return load.document(result, overview)
        case TraceDiagnosis():
            return trace.document(result, overview.timeline if overview else None)
        case Comparison():
            return comparison.document(result)
        case Bisection():
            return regression.bisect_document(result)
        case Gate():
            return regression.gate_document(result)
        case Experiment():
            return experiment.document(result)
        case DryRun():
            return experiment.dry_run_document(result)
        case Tuning():
            return tuning.document(result)
        case Roofline() | Oversized():
            return roofline.document(result)
        case Prediction():
            return prediction.document(result)
        case Storage():
            return storage.document(result)
