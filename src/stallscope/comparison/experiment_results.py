"""What `experiment` and `diagnose --prove` return. The field names are the keys of `--json`."""

from enum import StrEnum

import msgspec

from stallscope.comparison.agreement import Agreement
from stallscope.comparison.failures import SideFailures
from stallscope.comparison.results import Comparison, Verdict
from stallscope.diagnosis.results import Diagnosis
from stallscope.run.experiment import Check, Failure


class Status(StrEnum):
    RESULT = "result"
    # An ablation's speed.
    BOUND = "bound"
    WRONG = "wrong"
    NOT_APPLIED = "not-applied"
    # It ran, but so many requests failed that it has no speed.
    FAILING = "failing"
    FAILED = "failed"
    NOT_RUN = "not-run"


class Speedup(msgspec.Struct, frozen=True):
    """Above 1 is better, whatever the metric."""

    speedup: float
    low: float | None
    high: float | None


class VariantResult(msgspec.Struct, frozen=True, kw_only=True):
    """`verdict` is over all workloads, and `measured` over the loads of the first.

    Both are None unless the status is `result` or `bound`, and `measured` also if failures withhold
    a verdict. `comparisons` are with the baseline. `failures` are those of its whole trials.
    """

    name: str
    status: Status
    reason: str | None
    trials: int
    failure: Failure | None
    failures: SideFailures | None = None
    checks: tuple[Check, ...] = ()
    correctness: Agreement | None = None
    verdict: Verdict | None = None
    measured: Speedup | None = None
    comparisons: dict[str, Comparison] = {}


class Effect(Speedup, frozen=True):
    """`kind` is `alone`, `after-others`, or `interaction`: both together over the product of each.

    It is `clear` if its interval leaves out 1 and it is beyond the margin.
    """

    kind: str
    factors: tuple[str, ...]
    workload: str
    load: str
    clear: bool
    bound: bool


class Experiment(msgspec.Struct, frozen=True, kw_only=True):
    """`outcome` is the hypothesis's: `confirmed`, `smaller`, `larger`, `refuted` or `open`."""

    run: str
    hypothesis: str
    predicted_speedup: float
    metric: str
    outcome: str
    summary: str
    winner: str | None
    complete: bool
    error: str | None
    variants: tuple[VariantResult, ...]
    effects: tuple[Effect, ...]
    warnings: tuple[str, ...]


class PlannedTrial(msgspec.Struct, frozen=True):
    variant: str
    repeat: int
    url: str
    command: str | None


class DryRun(msgspec.Struct, frozen=True):
    hypothesis: str
    workloads: tuple[str, ...]
    schedule: tuple[PlannedTrial, ...]
    estimated_s: float
    assumptions: tuple[str, ...]


class ProofStep(msgspec.Struct, frozen=True):
    """One change that was tried. `run` is its experiment."""

    cause: str
    change: str
    metric: str
    predicted_speedup: float
    measured: Speedup | None
    kept: bool
    reason: str
    run: str


class Proof(msgspec.Struct, frozen=True, kw_only=True):
    """`after` is the diagnosis of `command`. `comparison` is None if no change was kept."""

    steps: tuple[ProofStep, ...]
    command: str
    ending: str
    seconds: float
    comparison: Comparison | None
    after: Diagnosis


class ProvedDiagnosis(Diagnosis, frozen=True, kw_only=True):
    proof: Proof
