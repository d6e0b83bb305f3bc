"""What a client measured: another tool's benchmark, or a load of ours that is set beside one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from stallscope.comparison.conditions import LOAD, Conditions
from stallscope.comparison.metrics import METRICS, Served, of_known
from stallscope.comparison.samples import (
    RunSample,
    StageSample,
    sample_summary,
    summary_stage,
    undiagnosed,
)
from stallscope.comparison.summary import Summary, Traffic, known, quotient
from stallscope.engines.benchmark_results import BenchmarkResult, mean_times_ms
from stallscope.engines.logs.stated import model_name
from stallscope.run.manifest import Stage
from stallscope.signals.series import Floats, ratio

_SOURCE = "a benchmark's result"
_OTHER_LENGTHS = 1.25


def sample_benchmarks(results: Sequence[tuple[str, BenchmarkResult]]) -> Iterator[RunSample]:
    """Results at one load are repeats of each other, unless their lengths differ."""
    lengths: dict[object, list[Floats]] = {}
    for name, result in results:
        stage = _stage(result)
        seen = lengths.setdefault(stage.level, [])
        own = np.log1p(ratio([result.total_input_tokens, result.total_output_tokens], stage.ok))
        alike = (abs(own - one).max() < math.log(_OTHER_LENGTHS) or not stage.ok for one in seen)
        if (place := next((n for n, fits in enumerate(alike) if fits), len(seen))) == len(seen):
            seen.append(own)
        assert stage.summary
        summary = replace(stage.summary, label=f"lengths {place + 1}" * bool(place))
        stated = {"server.model": model_name(result.model_id or ""), f"{LOAD}api": result.backend}
        conditions: Conditions = {key: value[:100] for key, value in stated.items() if value}
        if result.failed is None and result.num_prompts is None:
            conditions["real.succeeded"] = str(stage.ok)
        yield sample_summary(undiagnosed(name), replace(stage, summary=summary), conditions)


def summarise_load(run: RunSample) -> Iterator[RunSample]:
    """One for each stage."""
    arrival = run.conditions.get(f"{LOAD}arrival")
    burstiness = math.inf if arrival == "constant" else run.conditions.get(f"{LOAD}burstiness", 1)
    for stage in run.stages:
        served = stage.served
        figures = {name: metric.value(served) for name, metric in METRICS.items()}
        lengths = of_known(served.prompt_tokens), of_known(served.tokens)
        summary = _summary(dict(figures), stage.ok, served.lasted_s.sum(), lengths, stage.stage)
        load = _load(stage.stage, stage.ok + stage.failed, float(burstiness))
        summary = replace(summary, source="a load", load=load)
        yield replace(run, stages=(replace(stage, summary=summary, memory={}),))


def _stage(result: BenchmarkResult) -> StageSample:
    ok, ms = round(result.completed), result.latency_ms
    failed = round(result.failed or max((result.num_prompts or ok) - ok, 0))
    level = _level(result, ok + failed)
    lengths = quotient(result.total_input_tokens, ok), quotient(result.total_output_tokens, ok)
    ttft, tpot, e2e = mean_times_ms(result)
    figures = {
        "ttft_ms": ttft,
        "tpot_ms": tpot,
        "e2e_ms": e2e or (ttft if lengths[1] == 1 else None),
        "output_tokens_per_s": quotient(result.total_output_tokens, result.duration),
        **{f"{name}_p99_ms": ms.get(f"p99_{name}") for name in ("ttft", "tpot", "e2e")},
    }
    if served := _served(result):
        figures = {name: metric.value(served) for name, metric in METRICS.items()}
    summary = _summary(figures if ok else {}, ok, result.duration, lengths, level)
    load = _load(level, ok + failed, result.burstiness or 1.0) if result.request_rate else None
    stage = summary_stage(replace(summary, load=load), level, {"failed": failed})
    width = (level.concurrency or 1) if level.closed_loop else 1
    return replace(stage, served=served or stage.served, width=width, failure_kinds={})


def _level(result: BenchmarkResult, sent: int) -> Stage:
    cap = round(result.max_concurrency or 0) or None
    if result.request_rate == math.inf and not result.ramp_up_end_rps:
        return Stage(max(min(cap or sent, sent), 1))
    # A table has two decimals.
    rate = round(result.request_rate, 2) or result.request_rate if result.request_rate else None
    return Stage(cap, None if rate == math.inf else rate, ramp_to_per_s=result.ramp_up_end_rps)


def _load(level: Stage, sent: int, burstiness: float) -> str:
    """Above a server's capacity, the queue of an open loop grows for as long as it lasts."""
    return "" if level.closed_loop else f"{sent} requests, burstiness {burstiness:g}"


def _summary(
    figures: dict[str, float | None],
    ok: int,
    duration_s: float,
    lengths: tuple[float | None, float | None],
    level: Stage,
) -> Summary:
    prompt, output = (quotient(length, 1) for length in lengths)
    measured, batch = known(figures, output), None
    if in_flight := quotient(ok * measured.get("e2e_ms", 0) / 1000, duration_s):
        if not (level.closed_loop and level.concurrency):
            # Random arrivals leave the server idle for a part of the time.
            in_flight /= -math.expm1(-in_flight)
        batch = max(in_flight * (1 - measured.get("ttft_ms", 0) / measured["e2e_ms"]), 1)
    traffic = Traffic(prompt, output, quotient(prompt, output), in_flight, batch)
    return Summary(_SOURCE, measured, traffic, ok, at_client=True)


def _served(result: BenchmarkResult) -> Served | None:
    """A request that failed has no output."""
    if (
        not len(result.ttfts)
        == len(result.itls)
        == len(result.input_lens)
        == len(result.output_lens)
        > 0
    ):
        return None
    ttft_ms, tokens = 1000 * np.array(result.ttfts), np.array(result.output_lens)
    gaps_ms = 1000 * np.array([(sum(own), max(own, default=0)) for own in result.itls])
    ok, e2e_ms = (tokens > 0) & (ttft_ms > 0), ttft_ms + gaps_ms[:, 0]
    if ok.sum() != result.completed or not ((gaps_ms >= 0) & (gaps_ms < 1e18)).all():
        return None
    # Without their gaps, requests of several tokens would seem to end with the first.
    if (ok & (tokens > 1)).any() and not gaps_ms.any():
        return None
    lasted_s = e2e_ms * ratio(result.duration, e2e_ms[ok].sum())
    times = lasted_s, ttft_ms, ratio(gaps_ms[:, 0], tokens - 1), e2e_ms, gaps_ms[:, 1]
    return Served(*(column[ok] for column in (*times, tokens, np.array(result.input_lens))))
