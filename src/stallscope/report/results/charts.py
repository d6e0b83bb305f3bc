"""The plots of a page. Each is left out where it has no data."""

from collections.abc import Iterator, Sequence

from stallscope.diagnosis.overview.distributions import Distribution
from stallscope.floors.results import Roofline
from stallscope.report.plots import Plot, Series, plot
from stallscope.report.results.latency import stage_label
from stallscope.signals.latency import StageResult
from stallscope.units import duration

_NAMES = {
    "ttft_ms": "Time to first token (TTFT)",
    "tpot_ms": "Time per output token (TPOT)",
    "e2e_ms": "End-to-end latency (E2E)",
    "chunk_gap_ms": "Inter-chunk latency",
}
_MAX_LINES = 6


def sweeps(stages: Sequence[StageResult]) -> Iterator[Plot]:
    ordered = sorted(stages, key=lambda stage: (stage.rate_per_s or 0, stage.concurrency or 0))
    by_tokens = any(stage.output_tokens for stage in stages)
    for metric in ("ttft_ms", "tpot_ms", "e2e_ms"):
        measured = [stage for stage in ordered if getattr(stage, metric).count]
        if len(measured) > 1:
            series = [_sweep(measured, metric, one, by_tokens) for one in ("p50", "p99")]
            across = "Output tokens a second" if by_tokens else "Requests a second"
            yield plot(_NAMES[metric], series, across, "ms")


def _sweep(stages: Sequence[StageResult], metric: str, percentile: str, by_tokens: bool) -> Series:
    spreads = [getattr(stage, metric) for stage in stages]
    rough = any(percentile in spread.too_few_for for spread in spreads)
    rates = [s.output_tokens_per_s if by_tokens else s.requests_per_s for s in stages]
    points = list(zip(rates, (getattr(spread, percentile) for spread in spreads), strict=True))
    return Series(percentile + " (too few samples)" * rough, points, list(map(stage_label, stages)))


def distributions(every: Sequence[Distribution], stages: Sequence[StageResult]) -> Iterator[Plot]:
    """Cumulative, with a line for each stage, or for evenly spaced ones if there are many."""
    for metric, title in _NAMES.items():
        own = [one for one in every if one.metric == metric and one.stage < len(stages)]
        places = {round(i * (len(own) - 1) / (_MAX_LINES - 1)) for i in range(_MAX_LINES)}
        series = [_cumulative(one, stages[one.stage]) for i, one in enumerate(own) if i in places]
        if series:
            yield plot(title, series, "ms", "% within", log="x")


def _cumulative(one: Distribution, stage: StageResult) -> Series:
    points = []
    for value_ms, before, share in zip(one.values_ms, [0, *one.shares], one.shares, strict=False):
        points += [(value_ms, 100.0 * before), (value_ms, 100 * share)]
    return Series(f"{stage_label(stage)}, at most {duration(one.values_ms[-1] / 1000)}", points)


def roofline(result: Roofline, measured_ms: float | None = None) -> Plot:
    """For the devices that share a step."""
    operations, moved = result.operations_per_step.total, result.bytes_per_step.total
    intensity, slope = operations / moved, moved / result.memory_ms / 1e9
    low, high = min(intensity / 4, 1), max(intensity * 4, 1000)
    roof = Series(
        "memory bandwidth; the compute peak is not known",
        [(low, low * slope), (high, high * slope)],
    )
    if result.compute_ms:
        peak = operations / result.compute_ms / 1e9
        low, high = min(low, peak / slope / 4), max(high, 4 * peak / slope)
        roof = Series("the roofline", [(low, low * slope), (peak / slope, peak), (high, peak)])
    steps = {"the floor": result.floor_ms, "a decode step here, less the run's losses": measured_ms}
    marks = [
        Series(f"{name}, {duration(ms / 1000)}", [(intensity, operations / ms / 1e9)], [""])
        for name, ms in steps.items()
        if ms
    ]
    return plot(
        "Estimated from the model's shape", [roof, *marks], "FLOP per byte", "TFLOP/s", "xy"
    )
