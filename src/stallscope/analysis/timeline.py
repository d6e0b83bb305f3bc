"""One timeline of the engine: slices of time, each split among the states that it was in."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from stallscope.analysis.admission import Admission, admit
from stallscope.analysis.chunks import Streams
from stallscope.analysis.host import Host, HostLoss, explain_host
from stallscope.analysis.metrics import Metrics
from stallscope.analysis.prefill import Windows, split_prefills
from stallscope.analysis.progress import Progress, cut_slices, track_progress
from stallscope.analysis.requests import Requests, prompt_sizes
from stallscope.analysis.series import Flags, Floats, Level, ratio, weighted_quantile
from stallscope.analysis.stepcost import BatchHints, Decoding, StepCost, fit_step_cost
from stallscope.analysis.traffic import OtherPrompts, Traffic, find_traffic
from stallscope.engines.engine import Signal
from stallscope.run.reader import Run
from stallscope.run.tables import Purpose

# Streams wait for each other's prompts on any healthy server. A prompt of our own load counts
# as interference only if it is long, and stops the others for many steps.
_LONG_PROMPT_TOKENS = 256
_LONG_PROMPT_STEPS = 10
# About the most prompt tokens that cost as much as a decode step: on a CPU, and on anything.
_CPU_STEP_TOKENS = 16
_ANY_STEP_TOKENS = 256


class Activity(StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"
    LONG_PREFILL = "long-prefill"
    OTHERS_PREFILL = "others-prefill"
    OTHERS_DECODE = "others-decode"
    THROTTLED = "throttled"
    CPU_WAIT = "cpu-wait"
    OWN_THREADS = "own-threads"
    STOLEN = "stolen"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Timeline:
    """`seconds` adds up to `busy_s` in each slice: the time with a request of ours in the engine.

    `requests` are those of the load that got a token; `prefill_s` and `long_prompt` go with them.
    """

    requests: Requests
    admission: Admission
    prefill_s: Floats
    long_prompt: Flags
    edges: Floats
    busy_s: Floats
    seconds: dict[Activity, Floats]
    progress: Progress
    step_cost: StepCost
    # Other clients' sequences in our batches, on average.
    others_in_batch: float
    # Whether it is the length of their prompts that sets other clients apart from our load.
    others_are_long: bool
    host: Host | None
    traffic: Traffic


def build_timeline(run: Run, sent: Requests, chunks: Streams, metrics: Metrics) -> Timeline:
    """At least one request of the load must have succeeded."""
    requests = sent.where(sent.sent_for(Purpose.LOAD) & sent.answered)
    progress = track_progress(chunks.all_gaps(requests.id, requests.chunk_scale))
    traffic = find_traffic(metrics, sent, requests.last_s.max())
    admission = admit(requests, run.manifest.server.slots, progress, traffic, metrics)
    events_s = [admission.arrived_s, admission.started_s, requests.first_s, requests.last_s]
    edges = cut_slices(progress, np.concatenate([*events_s, [requests.last_s.max() + 1e-6]]))
    in_engine = Level.of_intervals(admission.arrived_s, requests.last_s)
    busy_s = in_engine.occupied().integral().per_slice(edges)
    host = explain_host(run, edges, busy_s)
    loss = host.loss if host else HostLoss(*np.zeros((5, len(busy_s))))

    steps = progress.steps.per_slice(edges)
    streams = ratio(progress.tokens.per_slice(edges), steps)
    others = traffic.occupancy.others_at(edges[:-1])
    if admission.slots:
        others = np.minimum(others, (admission.slots.count - streams).clip(min=0))
    decoding = Decoding(steps, streams + others, (busy_s - loss.total()).clip(min=0), loss.total())
    read_tokens = (prompt_sizes(requests) - np.nan_to_num(requests.cached_tokens)).clip(min=1)
    windows = Windows(admission.started_s, requests.first_s, read_tokens)
    accelerated = bool(host and host.uses_accelerator)
    hints = BatchHints(sent, run.manifest.server.output_layer_share, accelerated, traffic.alone)
    cost = fit_step_cost(decoding, windows.per_slice(edges) > 0, hints)
    cost = _under_ceiling(cost, decoding, windows, traffic, metrics, host, edges[-1])
    work = _split_work(edges, decoding, cost, windows, traffic)
    return Timeline(
        requests=requests,
        admission=admission,
        prefill_s=work.prefill_s,
        long_prompt=work.long_prompt,
        edges=edges,
        busy_s=busy_s,
        seconds=work.seconds
        | {
            Activity.THROTTLED: loss.throttled,
            Activity.CPU_WAIT: loss.contended,
            Activity.OWN_THREADS: loss.own_threads,
            Activity.STOLEN: loss.stolen,
            Activity.UNEXPLAINED: loss.unexplained + work.unexplained_s,
        },
        progress=progress,
        step_cost=cost,
        others_in_batch=float(ratio((others * steps).sum(), steps.sum())),
        others_are_long=_are_long(traffic.prompts, windows),
        host=host,
        traffic=traffic,
    )


@dataclass(frozen=True)
class _Work:
    seconds: dict[Activity, Floats]
    unexplained_s: Floats
    prefill_s: Floats
    long_prompt: Flags


def _split_work(
    edges: Floats, decoding: Decoding, cost: StepCost, windows: Windows, traffic: Traffic
) -> _Work:
    """What the engine did with the time that the host left it."""
    stalled, stepping = decoding.stalled(cost), decoding.steps > 0
    prompt_tokens = windows.per_slice(edges)
    over_s = (decoding.net_s - cost.work_s(decoding.steps, decoding.batch)).clip(min=0)
    spare_s = np.where(stalled | (prompt_tokens > 0), over_s, 0.0)
    prefills = split_prefills(edges, spare_s, stalled, stepping, windows, traffic.prompts)
    slow_prompt = prefills.request_s >= _LONG_PROMPT_STEPS * cost.step_s
    long_prompt = slow_prompt & (windows.tokens >= _LONG_PROMPT_TOKENS)
    long_tokens = windows.per_slice(edges, long_prompt.astype(float))
    long_s = prefills.ours_s * ratio(long_tokens, prompt_tokens).clip(0, 1)
    left_s = (spare_s - prefills.ours_s - prefills.others_s).clip(min=0)
    occupancy = traffic.occupancy
    serving_others = ~stepping & occupancy.seen_near(occupancy.others > 0, edges[:-1], edges[1:])
    seconds = {
        Activity.DECODE: decoding.net_s - spare_s,
        Activity.PREFILL: prefills.ours_s - long_s,
        Activity.LONG_PREFILL: long_s,
        Activity.OTHERS_PREFILL: prefills.others_s,
        Activity.OTHERS_DECODE: left_s * serving_others,
    }
    return _Work(seconds, left_s * ~serving_others, prefills.request_s, long_prompt)


def _are_long(others: OtherPrompts, ours: Windows) -> bool:
    if not len(others.tokens):
        return False
    usual = weighted_quantile(others.tokens, others.tokens, 0.5)
    return bool(usual >= min(_LONG_PROMPT_TOKENS, 2.5 * np.median(ours.tokens)))


def _under_ceiling(
    cost: StepCost,
    decoding: Decoding,
    ours: Windows,
    traffic: Traffic,
    metrics: Metrics,
    host: Host | None,
    end_s: float,
) -> StepCost:
    """If every step held someone's prompt none stands out, but the token counts still tell."""
    step_tokens = _CPU_STEP_TOKENS if host and not host.uses_accelerator else _ANY_STEP_TOKENS
    prompts = traffic.prompts
    during = prompts.after_s < end_s
    others = prompts.tokens[during].sum() - metrics.gained(Signal.CACHED_PROMPT_TOKENS)
    if others <= 1.5 * step_tokens * max(decoding.steps.sum(), 1):
        return cost
    token_s = decoding.net_s.sum() / (others + ours.tokens.sum())
    ceiling_s = float(token_s * (step_tokens + cost.batch))
    if ceiling_s >= cost.step_s:
        return cost
    return replace(cost, step_s=ceiling_s, is_ceiling=True).with_slope(cost.slope_s)
