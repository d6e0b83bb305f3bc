"""A side of which only means are known, and how far those can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stallscope.comparison.intervals import ASSUMED_SD, Estimate, between_runs, t_quantile
from stallscope.comparison.metrics import E2E_PER_TOKEN

# Milliseconds, or any multiple of them, by phase and state.
Lines = dict[tuple[str, str], float]

# However steady one recording is, the next one differs by about this much.
LEAST_SD = 0.03
REPEATS = 3
# What single requests are taken to vary by, and the first token's wait.
_REQUEST_SD, _TTFT_SD = 0.25, 1.0
_ASSUMED_FREEDOM = 7


@dataclass(frozen=True)
class Traffic:
    """Means while the server was busy. What is not known is None.

    Of the requests `in_flight`, a step takes a `batch`. `prompt_ratio` is prompt tokens for each
    output token. `lost_share` is the part of the engine's time that its host took away.
    """

    prompt_tokens: float | None = None
    output_tokens: float | None = None
    prompt_ratio: float | None = None
    in_flight: float | None = None
    batch: float | None = None
    lost_share: float | None = None
    uncached_tokens: float | None = None


@dataclass(frozen=True)
class Summary:
    """`source` reads like "a watch". `sd` is the relative noise of the figures that show theirs.

    `load` is what a benchmark was told to send, beyond its stage. `label` tells apart stages of
    one level. `causes` are those found, by the term that each accounts for.
    """

    source: str
    figures: dict[str, float]
    traffic: Traffic
    requests: int = 0
    # Where they are not counted.
    least_requests: float = 0
    sd: dict[str, float] = field(default_factory=dict)
    lines: Lines = field(default_factory=dict)
    at_client: bool = False
    load: str | None = None
    label: str = ""
    causes: dict[str, str] = field(default_factory=dict)

    def noise(self, name: str) -> float:
        if name in self.sd:
            return self.sd[name]
        one_sd = _TTFT_SD if name.startswith("ttft") else _REQUEST_SD
        count = self.requests or self.least_requests
        sampling_sd = one_sd / math.sqrt(count) if count else 0.0
        return math.hypot(ASSUMED_SD, sampling_sd) * (2 if "p99" in name else 1)


def known(figures: dict[str, float | None], output_tokens: float | None) -> dict[str, float]:
    """Those that were measured, with the one that follows from them."""
    if (e2e_ms := figures.get("e2e_ms")) and output_tokens:
        figures = figures | {E2E_PER_TOKEN: e2e_ms / output_tokens}
    return {name: float(ms) for name, ms in figures.items() if ms and 1e-9 < ms < 1e18}


def quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above and below and 1e-9 < above / below < 1e18 else None


def contrast_means(
    a: Sequence[Summary], b: Sequence[Summary], name: str, confidence: float
) -> Estimate:
    values = [[one.figures[name] for one in side] for side in (a, b)]
    over_runs = between_runs(values[0], values[1], confidence)
    weight = math.sqrt(1 / len(a) + 1 / len(b))
    if min(len(a), len(b)) >= REPEATS:
        # Nothing says whether the sides took turns, so repeats that agree may share a drift.
        run_sd = math.hypot(over_runs.run_sd or 0.0, LEAST_SD)
        half = t_quantile(len(a) + len(b) - 2, confidence) * run_sd * weight
        return Estimate(over_runs.value, over_runs.value - half, over_runs.value + half, run_sd)
    # A deviation that so few runs show counts double.
    variances = (
        np.mean([one.noise(name) ** 2 for one in side]) + 4 * np.log(own).var()
        for side, own in zip((a, b), values, strict=True)
    )
    half = t_quantile(_ASSUMED_FREEDOM, confidence) * math.sqrt(sum(variances))
    return Estimate(over_runs.value, over_runs.value - half, over_runs.value + half)
