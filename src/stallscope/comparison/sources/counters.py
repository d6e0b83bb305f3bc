"""What an engine counted itself: in a watch, on saved pages, or in its log."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stallscope.comparison.conditions import Conditions, stated_conditions
from stallscope.comparison.intervals import noise_of_blocks
from stallscope.comparison.metrics import E2E_PER_TOKEN, RUNNING_PER_TOKEN
from stallscope.comparison.parts import Setup, add
from stallscope.comparison.samples import RunSample, StageSample, sample_summary, summary_stage
from stallscope.comparison.summary import LEAST_SD, Lines, Summary, Traffic, known, quotient
from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.saved.analysis import judge_saved
from stallscope.diagnosis.saved.servers import servers_in
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.engines.engine import Signal
from stallscope.errors import InputError
from stallscope.run.manifest import Ending, Option, Server, Stage
from stallscope.run.saved import SavedManifest
from stallscope.run.served import Log, Stated
from stallscope.signals.counters import Counters, as_count
from stallscope.signals.engine_latency import phase_seconds
from stallscope.signals.failures import FailureCounts, counted_failures, log_failures
from stallscope.signals.pages.window import Window
from stallscope.signals.series import Intervals
from stallscope.timeline.budget import Phase
from stallscope.timeline.state import HOST_LOSSES, UNATTRIBUTED, State

_ENOUGH_REPORTS, _NO_QUEUE = 5, 1.05
_FINISHED = f"{Signal.E2E_S}.count"
# The parts of its time, by whose differences a watch shows its noise.
BLOCKS = 8
_SLOWDOWNS = {*HOST_LOSSES, State.GPU_THROTTLED, State.SLOW_STEPS} - UNATTRIBUTED


def sample_watch(
    diagnosis: Diagnosis,
    totals: WatchTotals,
    blocks: Sequence[Counters],
    setup: Setup,
    conditions: Conditions,
    source: str = "a watch",
) -> RunSample:
    """`blocks` are what the counters gained in equal parts of the time."""
    summary, running_s = _counted(totals, diagnosis), sum(totals.running.values())
    lost_s = sum(totals.running.get(s, 0.0) for s in _SLOWDOWNS)
    figures, traffic, sd = summary.figures, summary.traffic, _noise(blocks)
    if running_s and totals.busy_s and not totals.ungauged:
        held = (totals.total_s / totals.busy_s, running_s / totals.busy_s)
        lost_share = lost_s / running_s if totals.saw_host else None
        traffic = replace(traffic, in_flight=held[0], batch=held[1], lost_share=lost_share)
        if running_ms := figures.get(RUNNING_PER_TOKEN):
            figures = {E2E_PER_TOKEN: running_ms * totals.total_s / running_s} | figures
        if RUNNING_PER_TOKEN in sd and totals.total_s < _NO_QUEUE * running_s:
            sd = {E2E_PER_TOKEN: sd[RUNNING_PER_TOKEN]} | sd
    source += " without its host" * (not totals.saw_host)
    summary = replace(summary, source=source, figures=figures, traffic=traffic, sd=sd)
    # The gauges miss requests that end together.
    summary = replace(summary, least_requests=totals.finished)
    gone = diagnosis.ending is Ending.SERVER_GONE
    stage = _stage(summary, counted_failures(totals, summary.requests), gone)
    return sample_summary(diagnosis, stage, conditions, setup, on_gpu=totals.accelerated)


def sample_saved(manifest: SavedManifest, name: str) -> RunSample:
    """The pages give the figures, if they have any."""
    only, *others = servers_in(manifest)
    if others:
        raise InputError(f"{name} is of {len(others) + 1} servers; give the files of one")
    if not (only.window or only.log):
        raise InputError(f"{name} has only a benchmark's sums; give the benchmark's own file")
    window, whole = only.window, only.log
    log, stated = (whole.facts, whole.stated) if whole else (None, Stated())
    # The budget must be of the same requests as the figures.
    own = SavedManifest(pages=manifest.pages) if window else SavedManifest(logs=manifest.every_log)
    diagnosis = judge_saved(own, name)
    summary = _counted(window, diagnosis) if window else None
    if window and summary and (summary.figures or not log):
        failures = counted_failures(window, summary.requests)
        summary = replace(summary, traffic=_with_batch(summary, window))
    else:
        assert whole
        summary, failures = _logged(whole), log_failures(whole.facts)
    settings = {one.name: one.in_effect for one in log.settings} if log else {}
    in_effect = tuple(Option(name, name, value) for name, value in settings.items())
    models = tuple(filter(None, [stated.model or diagnosis.model]))
    server = Server("", diagnosis.engine, stated.version, models, options=stated.options)
    conditions = stated_conditions(server, settings)
    on_gpu = "cuda_graphs" in settings or not settings.get("gpu_layers", "0").startswith("0")
    stage = _stage(summary, failures, bool(log and log.crashed))
    return sample_summary(diagnosis, stage, conditions, Setup(server, resolved=in_effect), on_gpu)


def _stage(summary: Summary, failures: FailureCounts, gone: bool) -> StageSample:
    """A healthy server's clients cancel too, so their part counts only where it is large."""
    counts = failures.kinds if failures.failing else failures.errors
    kinds = {kind: as_count(count) for kind, count in counts.items()}
    ok = max(summary.requests, as_count(failures.requests) - sum(kinds.values()))
    return replace(summary_stage(summary, Stage(None), kinds), ok=ok, server_gone=gone)


def _counted(counters: Counters, diagnosis: Diagnosis) -> Summary:
    tokens, finished = counters.gained(Signal.OUTPUT_TOKENS), counters.gained(_FINISHED)
    prompts = counters.gained(Signal.PROMPT_TOKENS) or counters.gained(
        Signal.COMPUTED_PROMPT_TOKENS
    )
    lengths = quotient(prompts, finished), quotient(tokens, finished)
    uncached = quotient(counters.computed_prompt_tokens, finished)
    traffic = Traffic(*lengths, quotient(prompts, tokens), uncached_tokens=uncached)
    lines = _lines(diagnosis, counters.gained(f"{Signal.TOKEN_GAP_S}.sum"))
    return Summary("saved pages", _figures(counters), traffic, as_count(finished), lines=lines)


def _figures(counters: Counters) -> dict[str, float]:
    tokens, (prefill_s, decode_s) = counters.gained(Signal.OUTPUT_TOKENS), phase_seconds(counters)
    # A gap ends with one token, and with those of a draft that were accepted.
    gaps = counters.gained(f"{Signal.TOKEN_GAP_S}.count") + counters.gained(Signal.ACCEPTED_TOKENS)
    gap_s = quotient(counters.gained(f"{Signal.TOKEN_GAP_S}.sum"), gaps)
    seconds = {
        "ttft_ms": counters.mean(Signal.TTFT_S),
        "tpot_ms": gap_s or quotient(decode_s, tokens),
        "e2e_ms": counters.mean(Signal.E2E_S),
        RUNNING_PER_TOKEN: quotient(decode_s and prefill_s + decode_s, tokens),
    }
    output_tokens = quotient(tokens, counters.gained(_FINISHED))
    return known({name: s and 1000 * s for name, s in seconds.items()}, output_tokens)


def _lines(diagnosis: Diagnosis, decode_s: float = 0.0) -> Lines:
    """Where a watch cannot tell prefill from decode, the gaps between tokens do."""
    running_s = sum(line.seconds for line in diagnosis.budget if line.phase is Phase.RUNNING)
    decoding = min(quotient(decode_s, running_s) or 1.0, 1.0)
    shares = {Phase.RUNNING: {Phase.PREFILL: 1 - decoding, Phase.DECODE: decoding}}
    return add(
        [
            {(phase.value, line.state.value): share * line.seconds}
            for line in diagnosis.budget
            for phase, share in shares.get(line.phase, {line.phase: 1.0}).items()
            if line.state is not State.ASLEEP
        ]
    )


def _with_batch(summary: Summary, window: Window) -> Traffic:
    """Pages have no clock, but they count steps. By Little's law, the queue follows from that."""
    steps = window.gained(Signal.STEPS) or window.gained(f"{Signal.STEP_TOKENS}.count")
    sequences = window.gained(Signal.OUTPUT_TOKENS) - window.gained(Signal.ACCEPTED_TOKENS)
    decoded = quotient(*map(window.gained, (Signal.DECODED_SEQUENCES, Signal.DECODE_STEPS)))
    if not (batch := decoded or quotient(sequences, steps)):
        return summary.traffic
    phases = add([{phase: s} for (phase, _), s in summary.lines.items()])
    queued = quotient(phases.get(Phase.QUEUE), sum(phases.values())) or 0.0
    batch = max(batch, 1.0)
    return replace(summary.traffic, in_flight=quotient(batch, 1 - queued), batch=batch)


def _logged(whole: Log) -> Summary:
    log = whole.facts
    if timed := log.timings:
        ended = [
            (r.end_s - r.prefill_s - r.decode_s, r.end_s) for r in whole.requests.rows if r.end_s
        ]
        tokens, spans = timed.output_tokens, Intervals(*np.reshape(ended, (-1, 2)).T)
        busy_s = float(spans.covered().values[-1]) if len(spans) else 0.0
        prompt, output = (quotient(n, timed.requests) for n in (timed.prompt_tokens, tokens))
        batch = quotient(float(spans.length_s.sum()), busy_s)
        times_s = {"tpot_ms": timed.decode_s, RUNNING_PER_TOKEN: timed.prefill_s + timed.decode_s}
        figures = known({name: quotient(1000 * s, tokens) for name, s in times_s.items()}, None)
        traffic = Traffic(prompt, output, quotient(prompt, output), batch=batch)
        phases = {Phase.PREFILL: timed.prefill_s, Phase.DECODE: timed.decode_s}
        lines = {(phase.value, State.COMPUTING.value): s for phase, s in phases.items() if s}
        return Summary("a log", figures, traffic, timed.requests, lines=lines)
    reports = max(log.every_reports().values(), key=lambda one: one.busy, default=None)
    if not reports or reports.busy < _ENOUGH_REPORTS:
        return Summary("a log", {}, Traffic())
    # Little's law again. A report has the requests of one moment, and the rate since the last.
    running, rate, prompts = (
        reports.running,
        reports.output_tokens_per_s,
        reports.prompt_tokens_per_s,
    )
    tpot_ms = quotient(1000 * running.mean, rate.mean)
    in_flight = running.mean + reports.waiting.mean + reports.deferred.mean
    per_token = {"tpot_ms": tpot_ms, E2E_PER_TOKEN: quotient(1000 * in_flight, rate.mean)}
    prompt_ratio = quotient(prompts.mean if prompts else None, rate.mean)
    traffic = Traffic(None, None, prompt_ratio, max(in_flight, 1), max(running.mean, 1))
    summary = Summary("a log", known(per_token, None), traffic)
    # The most that values between zero and their largest can vary around such a mean.
    variance = sum(max((quotient(one.max, one.mean) or 1) - 1, 0) for one in (running, rate))
    sd = math.hypot(summary.noise("tpot_ms"), math.sqrt(variance / reports.busy))
    return replace(summary, sd=dict.fromkeys(summary.figures, sd))


def _noise(blocks: Sequence[Counters]) -> dict[str, float]:
    """Of the figures that every block has."""
    each = list(map(_figures, blocks))
    columns = {name: [one.get(name, 0.0) for one in each] for one in each for name in one}
    whole = {name: np.log(own) for name, own in columns.items() if all(own)}
    if "tpot_ms" not in whole:
        return {}
    return {
        name: math.hypot(noise_of_blocks(own, whole["tpot_ms"]), LEAST_SD)
        for name, own in whole.items()
    }
