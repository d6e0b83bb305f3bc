"""What `compare` returns. The field names are the keys of `--json`."""

from enum import StrEnum

import msgspec

from stallscope.comparison.conditions import Difference
from stallscope.comparison.failures import SideFailures
from stallscope.timeline.budget import Phase


class Verdict(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    INCONCLUSIVE = "inconclusive"


class Ratio(msgspec.Struct, frozen=True):
    """B over A. Memory has no bounds unless there are several runs."""

    ratio: float
    low: float | None
    high: float | None
    a: float
    b: float


class StageComparison(msgspec.Struct, frozen=True):
    """`failed` and `within_slo` are shares of the requests, of A and of B.

    `metrics` are of the requests that succeeded. `withheld`: failures leave no verdict on them.
    """

    load: str
    concurrency: int | None
    rate_per_s: float | None
    verdict: Verdict
    runs_needed: int | None
    metrics: dict[str, Ratio]
    requests: tuple[int, int]
    failed: tuple[float, float]
    fails_more: bool
    fails_less: bool
    withheld: bool
    within_slo: tuple[float, float] | None


class BudgetMove(msgspec.Struct, frozen=True):
    """Of the mean request."""

    phase: str
    state: str
    a_ms: float
    b_ms: float


class Explained(msgspec.Struct, frozen=True):
    """A term of the mean request, with its `share` of the change from A to B.

    A term of a step has a `phase`, and is priced at A's number of steps. One that `is_more_work`
    has what B's further or larger steps take. `difference` is a name among `differences`.
    """

    term: str
    phase: Phase | None
    is_more_work: bool
    a_ms: float
    b_ms: float
    share: float
    cause: str | None
    difference: str | None


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """`metrics` are geometric means over the stages.

    `regression`: at some load B is slower, or more of its requests fail.
    `failures` are A's and B's. `unexplained_share` is what `explanation` leaves of the change.
    That and `budget` are of `explained_metric`. `not_compared` are metrics that a side lacks.
    """

    verdict: Verdict
    summary: str
    failures: tuple[SideFailures, SideFailures]
    metric: str
    margin: float
    fails_more: bool
    regression: bool
    runs_needed: int | None
    a: tuple[str, ...]
    b: tuple[str, ...]
    metrics: dict[str, Ratio]
    stages: tuple[StageComparison, ...]
    budget: tuple[BudgetMove, ...]
    explanation: tuple[Explained, ...] = ()
    unexplained_share: float = 1.0
    explained_metric: str = "e2e_ms"
    not_compared: tuple[str, ...] = ()
    differences: tuple[Difference, ...]
    warnings: tuple[str, ...]
