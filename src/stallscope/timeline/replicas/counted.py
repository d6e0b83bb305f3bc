"""What one replica counted over a period, in a form that adds up over periods."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.counters import Counters
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Flags, Floats, ratio
from stallscope.timeline.gauges.concurrency import counted, read_gauges
from stallscope.timeline.replicas.speeds import SIZES_PER_DOUBLING

_HISTOGRAMS = (Signal.E2E_S, Signal.QUEUE_S, Signal.PREFILL_S, Signal.TOKEN_GAP_S)
_KEPT = (
    *(f"{name}.{part}" for name in _HISTOGRAMS for part in ("sum", "count")),
    *(Signal.STEPS, f"{Signal.STEP_TOKENS}.count", Signal.DECODE_STEPS, Signal.DECODED_SEQUENCES),
    *(Signal.PROMPT_TOKENS, Signal.COMPUTED_PROMPT_TOKENS, Signal.OUTPUT_TOKENS),
    *(Signal.CACHED_PROMPT_TOKENS, Signal.CACHE_HIT_TOKENS),
    *(Signal.PREFILL_TOTAL_S, Signal.DECODE_TOTAL_S),
)
# Counters that move only when a request ends describe no shorter window.
_LONG_WINDOW_S = 10.0


class Counted(Counters, msgspec.Struct):
    """The more windows are added up, the better a slow step is told from a large batch."""

    gains: dict[str, float] = {}
    period_s: float = 0.0
    # The gauges' integrals.
    running_s: float = 0.0
    waiting_s: float = 0.0
    # The requests that the gauges saw leave, for an engine that counts none.
    seen_leaving: float = 0.0
    # Of the windows without a prefill: the steps and their seconds, by the class of the batch.
    plain: dict[int, tuple[float, float]] = {}
    # Over all windows, the sums of 1, x, y, xx, xy and yy: the logs of the batch and of its step.
    moments: tuple[float, float, float, float, float, float] = (0, 0, 0, 0, 0, 0)

    @classmethod
    def of(cls, gains: Mapping[str, float], means: Mapping[str, float], period_s: float) -> Self:
        """One window. `gains` are the counters' and `means` the gauges', by `Signal`."""
        running, waiting = (means.get(gauge, 0.0) for gauge in (Signal.RUNNING, Signal.WAITING))
        kept = {str(name): float(gains[name]) for name in _KEPT if name in gains}
        own = cls(kept, period_s, running * period_s, waiting * period_s)
        if own.mean(Signal.TOKEN_GAP_S) or period_s >= _LONG_WINDOW_S:
            own._note_steps(own.batch, own.token_gap_s, plain=False)
        return own

    def __add__(self, other: "Counted") -> "Counted":
        plain = dict(self.plain)
        for size, (steps, seconds) in other.plain.items():
            before = plain.get(size, (0.0, 0.0))
            plain[size] = before[0] + steps, before[1] + seconds
        return Counted(
            self.gains | {name: self.gained(name) + gain for name, gain in other.gains.items()},
            self.period_s + other.period_s,
            self.running_s + other.running_s,
            self.waiting_s + other.waiting_s,
            self.seen_leaving + other.seen_leaving,
            plain,
            tuple(np.add(self.moments, other.moments).tolist()),
        )

    @property
    def requests(self) -> float | None:
        return self.gains.get(f"{Signal.E2E_S}.count")

    @property
    def request_s(self) -> float:
        return self.running_s + self.waiting_s or self.gained(f"{Signal.E2E_S}.sum")

    @property
    def output_tokens(self) -> float:
        return self.gained(Signal.OUTPUT_TOKENS)

    @property
    def prompt_tokens(self) -> float:
        return self.gains.get(Signal.PROMPT_TOKENS, self.gained(Signal.COMPUTED_PROMPT_TOKENS))

    @property
    def prefilled_tokens(self) -> float:
        cached = self.gains.get(Signal.CACHED_PROMPT_TOKENS, self.gained(Signal.CACHE_HIT_TOKENS))
        return max(self.prompt_tokens - cached, 0.0)

    @property
    def steps(self) -> float:
        return self.gains.get(Signal.STEPS, self.gained(f"{Signal.STEP_TOKENS}.count"))

    @property
    def token_gap_s(self) -> float:
        """Zero if it is not known."""
        whole = float(ratio(self.gained(Signal.DECODE_TOTAL_S), self.output_tokens))
        return self.mean(Signal.TOKEN_GAP_S) or whole

    @property
    def batch(self) -> float:
        if steps := self.gained(Signal.DECODE_STEPS):
            return max(self.gained(Signal.DECODED_SEQUENCES) / steps, 1.0)
        gaps = self.gained(f"{Signal.TOKEN_GAP_S}.count") or self.output_tokens
        return max(float(ratio(gaps, self.steps) or ratio(self.running_s, self.period_s)), 1.0)

    def _note_steps(self, batch: float, step_s: float, *, plain: bool) -> None:
        if not (step_s > 0 and math.isfinite(step_s * batch)):
            return
        x, y = math.log(batch), math.log(step_s)
        self.moments = (1, x, y, x * x, x * y, y * y)
        if plain:
            size = round(math.log2(batch) * SIZES_PER_DOUBLING)
            self.plain = {size: (self.steps, self.steps * step_s)}


def count_windows(metrics: Metrics) -> Counted:
    """The sum of the windows between a recording's scrapes."""
    if (gauges := read_gauges(metrics)) is None or len(gauges.time_s) < 2:
        return Counted()
    names = [str(name) for name in _KEPT if name in metrics.series]
    gains = {name: metrics.series[name].growth_at(gauges.time_s)[1:].tolist() for name in names}
    running, waiting = _between(gauges.running), _between(gauges.waiting)
    windows = [
        Counted.of(
            {name: gains[name][n] for name in names},
            {Signal.RUNNING: running[n], Signal.WAITING: waiting[n]},
            period_s,
        )
        for n, period_s in enumerate(np.diff(gauges.time_s).tolist())
    ]
    prefilling = _may_prefill(metrics, gauges.time_s)
    for n, (own, following) in enumerate(pairwise(windows)):
        if own.steps and not (own.prompt_tokens or following.prompt_tokens or prefilling[n]):
            if gap_s := own.mean(Signal.TOKEN_GAP_S):
                own._note_steps(own.batch, gap_s, plain=True)
            elif gauges.running[n] == gauges.running[n + 1] >= 1:
                own._note_steps(running[n], own.period_s / own.steps, plain=True)
    return sum(windows, Counted(seen_leaving=float(np.ptp(gauges.left))))


def _may_prefill(metrics: Metrics, time_s: Floats) -> Flags:
    """A prompt is counted when its prefill ends, which may have begun many windows before."""
    first_s, firsts, prefill_s = (
        np.diff(counted(metrics, time_s, name))
        for name in (f"{Signal.TTFT_S}.sum", f"{Signal.TTFT_S}.count", Signal.PREFILL_TOTAL_S)
    )
    took_s = np.maximum(ratio(first_s, firsts), prefill_s)
    began_s = np.where(took_s > 0, time_s[:-1] - took_s, np.inf)
    return np.asarray(np.minimum.accumulate(began_s[::-1])[::-1] < time_s[1:])


def _between(gauge: Floats) -> list[float]:
    return list(map(float, (gauge[:-1] + gauge[1:]) / 2))
