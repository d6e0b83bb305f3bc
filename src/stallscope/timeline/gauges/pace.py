"""Where the engine's steps fell behind their usual pace, and whether a long prompt did that."""

from dataclasses import dataclass

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import (
    Flags,
    Floats,
    Level,
    Total,
    ratio,
    true_runs,
    weighted_quantile,
)
from stallscope.timeline.gauges.concurrency import RequestGauges, counted, spread_over
from stallscope.timeline.timeline import LONG_PROMPT_STEPS, LONG_PROMPT_TOKENS

STEP_COUNTERS = (Signal.STEPS, f"{Signal.STEP_TOKENS}.count")
DECODE_COUNTERS = (f"{Signal.DECODE_S}.sum", Signal.DECODE_TOTAL_S)

_STALL_FACTOR = 2.0
_LEAST_STEPS = 10


@dataclass(frozen=True)
class Ticks:
    """Between two of `time_s`: the steps, the tokens of all and of long prompts, and the streams.

    `streams` were there throughout, as far as can be told, and `batch` at some time.
    """

    time_s: Floats
    steps: Floats
    prompt_tokens: Floats
    long_tokens: Floats
    streams: Floats
    batch: Floats


@dataclass(frozen=True)
class Pace:
    """Seconds in each slice: in the prefill of long prompts, and stopped with neither a step nor a
    prompt to show for it. `streams` were running during those prefills."""

    step_s: float
    prefill_s: Floats
    stopped_s: Floats
    streams: Floats
    long_tokens: float


def scraped_ticks(metrics: Metrics, gauges: RequestGauges) -> Ticks | None:
    time_s = gauges.time_s
    if len(time_s) < 2 or not any(name in metrics.series for name in STEP_COUNTERS):
        return None
    tokens = counted(metrics, time_s, Signal.PROMPT_TOKENS, Signal.COMPUTED_PROMPT_TOKENS)
    tokens = np.diff(tokens - counted(metrics, time_s, Signal.CACHED_PROMPT_TOKENS)).clip(min=0)
    prompts = np.diff(counted(metrics, time_s, f"{Signal.TTFT_S}.count")).clip(min=1)
    return Ticks(
        time_s,
        steps=np.diff(counted(metrics, time_s, *STEP_COUNTERS)),
        prompt_tokens=tokens,
        long_tokens=tokens * (tokens >= LONG_PROMPT_TOKENS * prompts),
        streams=np.minimum(gauges.running[:-1], gauges.running[1:]),
        batch=np.maximum(gauges.running[:-1], gauges.running[1:]),
    )


def find_pace(ticks: Ticks, edges: Floats, work_s: Floats) -> Pace | None:
    """None if too few steps were free of long prompts to tell the usual pace."""
    took_s = Total.of_slices(edges, work_s).per_slice(ticks.time_s)
    inside = (ticks.time_s[:-1] >= edges[0]) & (ticks.time_s[1:] <= edges[-1])
    plain = inside & (ticks.long_tokens == 0) & (ticks.steps > 0) & (took_s > 0)
    if ticks.steps[plain].sum() < _LEAST_STEPS:
        return None
    step_s = weighted_quantile(ratio(took_s, ticks.steps)[plain], ticks.steps[plain], 0.5)
    batch = max(weighted_quantile(ticks.batch[plain], ticks.steps[plain], 0.5), 1.0)
    # On a CPU, a larger batch can take longer in proportion.
    due_s = step_s * (ticks.batch / batch).clip(min=1)
    each_s = took_s / ticks.steps.clip(min=1)
    stalled, behind_s = each_s > _STALL_FACTOR * step_s, (took_s - due_s * ticks.steps).clip(min=0)
    prefill_s, stopped_s, streams = (np.zeros(len(took_s)) for _ in range(3))
    long_tokens = 0.0
    for start, end in true_runs(stalled):
        # A prompt is counted with its first token, which may be just after the stall.
        stall, until = slice(start, end), slice(start, end + 1)
        tokens, lost_s = ticks.long_tokens[until].sum(), behind_s[stall].sum()
        if lost_s <= LONG_PROMPT_STEPS * step_s:
            continue
        if tokens >= LONG_PROMPT_TOKENS:
            prefill_s[stall], streams[stall] = behind_s[stall], ticks.streams[stall]
            long_tokens += tokens
        elif end < len(took_s):
            # A token of a prompt never takes longer than a whole step of one stream.
            prompts_s = ticks.prompt_tokens[until].sum() * step_s
            beyond_doubt = each_s[stall] > _STALL_FACTOR * due_s[stall]
            stopped_s[stall] = behind_s[stall] * beyond_doubt * max(1 - prompts_s / lost_s, 0)
    return Pace(
        step_s,
        prefill_s=spread_over(ticks.time_s, prefill_s, edges, work_s),
        stopped_s=spread_over(ticks.time_s, stopped_s, edges, work_s),
        streams=Level(ticks.time_s, np.append(streams, 0.0)).at((edges[:-1] + edges[1:]) / 2),
        long_tokens=float(long_tokens),
    )


def share_lost_while(ticks: Ticks, edges: Floats, work_s: Floats, during: Flags) -> float:
    """Of the work in the ticks `during`, by the steps of the same batch size in the others."""
    took_s = Total.of_slices(edges, work_s).per_slice(ticks.time_s)
    plain = (ticks.long_tokens == 0) & (ticks.steps > 0) & (took_s > 0) & (ticks.streams > 0)
    spent_s = due_s = 0.0
    for batch in np.unique(ticks.batch[plain & during]):
        alike = plain & (ticks.batch == batch)
        if ticks.steps[usual := alike & ~during].sum() >= _LEAST_STEPS:
            step_s = weighted_quantile(ratio(took_s, ticks.steps)[usual], ticks.steps[usual], 0.5)
            spent_s += took_s[alike & during].sum()
            due_s += step_s * ticks.steps[alike & during].sum()
    return max(1 - due_s / spent_s, 0.0) if spent_s else 0.0


def stalled_streams(
    pace: Pace, metrics: Metrics, running: Floats, prefill_s: Floats, work_share: float
) -> Floats:
    """A gauge cannot tell a stalled stream from the request that is in prefill. What the answers
    took beyond their steps can."""
    decode_s = max(metrics.gained(name) for name in DECODE_COUNTERS)
    delay_s = decode_s * work_share - metrics.gained(Signal.OUTPUT_TOKENS) * pace.step_s
    most = np.minimum(pace.streams, running)
    least = (most - 1).clip(min=0)
    shown = np.clip(ratio(delay_s - least @ prefill_s, (most - least) @ prefill_s), 0, 1)
    return np.asarray(least + shown * (most - least))
