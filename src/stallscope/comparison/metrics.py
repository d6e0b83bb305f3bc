"""The figures that are compared, each as a function of some of a stage's requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import SupportsFloat

import numpy as np

from stallscope.errors import InputError
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, ratio

_TAIL = 0.01
# Figures of inputs that do not count requests. The second leaves out the queue.
E2E_PER_TOKEN, RUNNING_PER_TOKEN, STEP = OF_SUMMARIES = (
    "e2e_ms_per_token",
    "running_ms_per_token",
    "step_ms",
)


@dataclass(frozen=True)
class Served:
    """Requests that succeeded, in the order sent. `lasted_s` add up to the stage's duration."""

    lasted_s: Floats
    ttft_ms: Floats
    tpot_ms: Floats
    e2e_ms: Floats
    longest_gap_ms: Floats
    tokens: Floats
    prompt_tokens: Floats

    @classmethod
    def of(cls, ok: Requests, closed_loop: bool) -> "Served":
        order = np.argsort(ok.scheduled_s, kind="stable")
        due_s = ok.scheduled_s[order]
        lasted_s, e2e_s = np.diff(due_s, append=ok.last_s.max(initial=0)), ok.last_s[order] - due_s
        return cls(
            # In a closed loop a stream is never idle, so the duration is split by latency.
            lasted_s=e2e_s * ratio(lasted_s.sum(), e2e_s.sum()) if closed_loop else lasted_s,
            ttft_ms=1000 * (ok.first_s[order] - due_s),
            tpot_ms=1000 * ok.tpot_s[order],
            e2e_ms=1000 * e2e_s,
            longest_gap_ms=1000 * ok.longest_gap_s[order],
            tokens=ok.tokens[order],
            prompt_tokens=ok.prompt_tokens[order],
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def part(self, start: int, stop: int) -> "Served":
        return Served(*(getattr(self, field.name)[start:stop] for field in fields(self)))


@dataclass(frozen=True)
class Metric:
    """`deciding_share` is that of the requests that determine it. A missing value is NaN."""

    value: Callable[[Served], float]
    deciding_share: float = 1.0
    more_is_better: bool = False


def of_known(values: Floats, statistic: Callable[[Floats], SupportsFloat] = np.mean) -> float:
    known = values[values > 0]
    return float(statistic(known)) if len(known) else np.nan


def _p99(values: Floats) -> float:
    return of_known(values, lambda known: np.quantile(known, 1 - _TAIL))


def _throughput(served: Served) -> float:
    lasted_s, tokens = served.lasted_s.sum(), served.tokens.sum()
    return float(tokens / lasted_s) if lasted_s > 0 and tokens > 0 else np.nan


METRICS = {
    "ttft_ms": Metric(lambda served: of_known(served.ttft_ms)),
    "tpot_ms": Metric(lambda served: of_known(served.tpot_ms)),
    "e2e_ms": Metric(lambda served: of_known(served.e2e_ms)),
    "output_tokens_per_s": Metric(_throughput, more_is_better=True),
    "longest_gap_ms": Metric(lambda served: of_known(served.longest_gap_ms)),
    "ttft_p99_ms": Metric(lambda served: _p99(served.ttft_ms), _TAIL),
    "tpot_p99_ms": Metric(lambda served: _p99(served.tpot_ms), _TAIL),
    "e2e_p99_ms": Metric(lambda served: _p99(served.e2e_ms), _TAIL),
}


@dataclass(frozen=True)
class Criterion:
    """What a verdict is about. A ratio within `margin` of 1, either way, is the same."""

    metric: str = "e2e_ms"
    margin: float = 0.02


def criterion_of(metric: str, margin_percent: float, further: Sequence[str] = ()) -> Criterion:
    names = [*METRICS, *further]
    name = str(metric).strip().lower().replace("-", "_")
    if not (known := [known for known in (name, f"{name}_ms") if known in names]):
        raise InputError(f"the metric must be one of {', '.join(names)}; not {metric!r:.60}")
    if not 0 < margin_percent <= 100:
        raise InputError(f"the margin must be a percentage above 0, not {margin_percent!r}")
    return Criterion(known[0], margin_percent / 100)
