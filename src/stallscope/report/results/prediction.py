"""The document of a prediction."""

from collections.abc import Iterator, Sequence

from stallscope.diagnosis.prediction.analysis import curve_point
from stallscope.diagnosis.prediction.results import (
    Bounds,
    Check,
    CurvePoint,
    PredictedStage,
    Prediction,
    Settings,
    SloPrediction,
)
from stallscope.report.document import Block, Detail, Document, Items, Plots, Section, Table, Text
from stallscope.report.plots import Plot, Series, plot
from stallscope.report.results import next_steps
from stallscope.report.results.latency import number, stage_label
from stallscope.units import counted

_SATURATES = {
    "slots": "Its slots run out first.",
    "kv-cache": "Its KV cache fills first.",
    "batch-tokens": "The limit on a step's tokens binds first.",
    "prefill": "It is then bound by the device, mostly in prefill.",
    "decode": "It is then bound by the device, mostly in decode.",
    "api-server": "Its API server saturates first.",
}
_CHECKED = ("requests_per_s", "ttft_ms.mean", "ttft_ms.p99", "tpot_ms.mean", "e2e_ms.mean")
_CURVES = {"ttft_ms": "Mean TTFT", "tpot_ms": "Mean TPOT", "e2e_ms": "Mean request time"}


def document(result: Prediction) -> Document:
    answers = [
        Text(f"{result.traffic} {_settings(result)}", "quiet"),
        *([_objective(result.slo, result)] if result.slo else []),
        *([_check(result.check, result.stages)] if result.check else []),
    ]
    body = [
        Section("", list(_stages(result.stages))),
        Section("Latency against throughput", [Plots(list(_curves(result)))]),
        Section("The fit", list(_fit(result)), detail=Detail.FULL),
    ]
    return Document(
        subject=" ".join(filter(None, (result.engine, result.model)))
        + f", fitted on {result.fitted_on}",
        headline=_headline(result),
        findings=answers,
        body=body,
        warnings=result.warnings,
        next_steps=next_steps.sections(result),
        run=result.run,
    )


def _headline(result: Prediction) -> str:
    most, slo = result.capacity, result.slo
    saturation = (
        f"It saturates at {_within(most.requests_per_s, most.interval)} requests a second, or "
        f"{most.output_tokens_per_s:,.0f} output tokens. {_SATURATES[most.saturates_first]}"
    )
    if not slo:
        cost = most.cost_per_million_tokens
        return saturation + (f" A million output tokens then cost {cost:,.3g}." if cost else "")
    if not (slo.max_rate_per_s and slo.max_rate_interval):
        return f"No rate meets the SLO: even requests that come alone miss it. {saturation}"
    return (
        f"Within the SLO it takes a rate of {_within(slo.max_rate_per_s, slo.max_rate_interval)} "
        f"a second, or {counted(slo.max_users, 'user')}. {saturation}"
    )


def _within(value: float, bounds: Bounds) -> str:
    return f"{_short(value)} ({_short(bounds.low)}-{_short(bounds.high)})"


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _settings(result: Prediction) -> str:
    now, before = result.settings, result.recorded
    names = {"slots": "slots", "batch_tokens": "tokens a step", "kv_tokens": "tokens of KV cache"}
    parts = [
        f"{value:,} {name}" + (f" (was {old:,})" if old and old != value else "")
        for field, name in names.items()
        for value, old in [(getattr(now, field), getattr(before, field))]
        if value
    ]
    parts = ["1 slot" if part == "1 slots" else part for part in parts]
    parts += [now.device] if now.device else []
    parts += [f"a host {now.host_speed:g} times as fast"] if now.host_speed else []
    if now.replicas == 1:
        return f"The server has {', '.join(parts)}." if parts else ""
    each = ", ".join(parts) or "no known limit"
    return f"Each of {now.replicas} replicas ({now.routing}) has {each}."


def _stages(stages: Sequence[PredictedStage]) -> Iterator[Block]:
    priced = any(stage.cost_per_million_tokens for stage in stages)
    judged = any(stage.goodput for stage in stages)

    def figure(stage: PredictedStage, metric: str) -> str:
        mean, bounds = getattr(stage, metric).mean, stage.intervals.get(f"{metric}.mean")
        return _within(mean, bounds) if mean and bounds else number(mean)

    rows = [
        (
            stage_label(stage) + "*" * bool(stage.outside_measured_range),
            f"{stage.load_share:.0%}",
            number(stage.output_tokens_per_s),
            *(figure(stage, metric) for metric in _CURVES),
            *([f"{stage.goodput.share:.0%}"] if judged and stage.goodput else []),
            *[f"{cost:,.3g}" if (cost := stage.cost_per_million_tokens) else "-"] * priced,
        )
        for stage in stages
    ]
    headings = ("Load", "Of\ncapacity", "Total\ntok/s", "TTFT\nmean", "TPOT\nmean", "E2E\nmean")
    yield Table((*headings, *["Within\nSLO"] * judged, *["Cost of\n1M tok"] * priced), rows)
    tails = [
        (
            stage_label(stage),
            *(_tail(stage, metric) for metric in _CURVES),
            *(number(stage.mean_batch), f"{stage.preemptions:,}", f"{stage.cached_share:.0%}"),
        )
        for stage in stages
    ]
    more = ("TTFT p99", "TPOT p99", "E2E p99", "Mean batch", "Preemptions", "Prompts cached")
    yield Table(("Load", *more), tails, detail=Detail.FULL)
    yield Text("Times are in ms, with 95% intervals.", "quiet")
    if overloaded := [stage for stage in stages if stage.overloaded]:
        least = min(overloaded, key=lambda stage: stage.load_share)
        yield Text(
            f"At {stage_label(least)}{' and above' * (len(overloaded) > 1)} more comes than it can "
            "serve, so the queue grows for as long as that lasts. These times are of "
            f"{least.requests.ok:,} requests.",
            "warning",
        )
    reasons = [(stage_label(s), " ".join(s.outside_measured_range)) for s in stages]
    yield Section("* Outside the measured range", [Items([one for one in reasons if one[1]])])


def _tail(stage: PredictedStage, metric: str) -> str:
    p99, bounds = getattr(stage, metric).p99, stage.intervals.get(f"{metric}.p99")
    return _within(p99, bounds) if p99 and bounds else number(p99)


def _check(check: Check, stages: Sequence[PredictedStage]) -> Section:
    rows = [
        (
            stage_label(stages[one.stage]),
            one.figure,
            _within(one.predicted, one.interval),
            _short(one.measured),
            f"{one.error:+.0%}" + ", outside" * (not one.within_interval),
        )
        for one in check.figures
        if one.figure in _CHECKED and one.stage < len(stages)
    ]
    shares = (
        Text(
            f"At {stage_label(one)}, {one.goodput.share:.0%} of "
            f"{one.requests.ok + one.requests.failed:,} requests met the SLO."
        )
        for one in check.stages
        if one.goodput
    )
    table = Table(("Load", "Figure", "Predicted", "Measured", "Error"), rows, text_columns=2)
    return Section("Checked on the server", [table, *shares])


def _objective(slo: SloPrediction, result: Prediction) -> Section:
    limits = ", ".join(f"{name} {ms:g} ms" for name, ms in slo.limits_ms.items())
    blocks: list[Block] = []
    if slo.for_rate_per_s and slo.replicas_needed:
        needed = counted(slo.replicas_needed, "replica")
        blocks.append(Text(f"A rate of {_short(slo.for_rate_per_s)} a second needs {needed}."))
    closed = (s for s in result.stages if not (s.offered_per_s or s.requests.failed))
    missed = (s for s in closed if s.goodput and not s.goodput.met)
    if together := next((s for s in missed if 1 < (s.concurrency or 0) <= slo.max_users), None):
        blocks.append(
            Text(
                f"Users begin at different times. {together.concurrency:,} streams that begin "
                "together miss it, since their prompts wait for each other."
            )
        )
    if cost := slo.cost_per_million_tokens:
        blocks.append(Text(f"At the greatest rate, a million output tokens cost {cost:,.3g}."))
    if beyond := " ".join(slo.outside_measured_range):
        blocks.append(Text(f"That rate is outside the measured range. {beyond}", "warning"))
    if (best := slo.best) and best.settings != result.settings:
        beyond = " ".join(best.outside_measured_range)
        beyond = f" That is outside the measured range. {beyond}" if beyond else ""
        blocks.append(
            Text(
                f"With {_differences(best.settings, result.settings)} it would take "
                f"{_short(best.max_rate_per_s)} a second.{beyond}"
            )
        )
    elif best:
        blocks.append(Text("No other slots, tokens a step or KV cache would take 5% more."))
    if best and best.flags:
        blocks.append(Text(best.command or " ".join(best.flags), "command", private=True))
    return Section(f"The SLO: {limits}, for {100 * slo.share:g}% of requests", blocks)


def _differences(best: Settings, now: Settings) -> str:
    parts = [
        f"{best.slots:,} slots" if best.slots != now.slots else "",
        f"{best.batch_tokens:,} tokens a step" if best.batch_tokens != now.batch_tokens else "",
        f"{best.kv_tokens:,} tokens of KV cache, if memory allows,"
        if best.kv_tokens != now.kv_tokens
        else "",
    ]
    return " and ".join(filter(None, parts))


def _curves(result: Prediction) -> Iterator[Plot]:
    checked = result.check.stages if result.check else ()
    measured = [
        *result.measured,
        *(curve_point(s, stage_label(s)) for s in checked if s.requests.ok),
    ]
    served = (s for s in result.stages if s.requests.ok and not s.overloaded)
    asked = [curve_point(s, stage_label(s)) for s in served]

    def series(name: str, points: Sequence[CurvePoint], metric: str, *, joined: bool) -> Series:
        places = [(point.output_tokens_per_s, getattr(point, metric)) for point in points]
        return Series(name, places, [] if joined else [point.label for point in points], joined)

    for metric, title in _CURVES.items():
        every = (
            series("predicted, for requests at random times", result.curve, metric, joined=True),
            series("predicted stages", asked, metric, joined=False),
            series("measured", measured, metric, joined=False),
        )
        if drawn := [one for one in every if one.points]:
            yield plot(title, drawn, "Output tokens a second", "ms")


def _fit(result: Prediction) -> Iterator[Block]:
    fit, seen = result.fit, result.fit.measured_range
    yield Text(
        f"It is from {fit.seconds:,.0f} s of {fit.source}, with batches of {seen.least_batch:,.0f} "
        f"to {seen.batch:,.0f} and up to {seen.step_tokens:,.0f} prompt tokens in a step. "
        f"The run's own load is simulated to {fit.replay_error:+.0%}. 1,000 tokens of context add "
        f"{fit.context_ms_per_1000_tokens:.2g} ms to a step."
    )
    for heading, times_ms in (("Sequences", fit.decode_ms), ("Prompt tokens", fit.prefill_ms)):
        row = ("A step, in ms", *map(number, times_ms.values()))
        yield Table((heading, *(f"{size:,}" for size in times_ms)), [row])
